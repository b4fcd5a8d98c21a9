"""A real `burnish serve` process on loopback, and the small training loops that tests run on it through the SDK."""

import os
import re
import signal
import sys
import threading
import urllib.error
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import numpy as np
import tinker
import torch
from launched import Running, running
from safetensors.torch import load
from tinker import types
from tiny import letter_tokenizer

KEY = "tml-for-tests"
PATIENCE = 120
ADAM = types.AdamParams(learning_rate=0.02, eps=1e-6)  # the SDK's eps would turn rounding errors into whole steps
TEXTS = ["one and one is two", "one and two is three", "ten", "the quick brown fox jumps"]


@dataclass
class Server:
    url: str
    model: str
    job: Running

    @cached_property
    def rest(self):
        return tinker.RestClient(base_url=self.url, api_key=KEY)

    def weights(self, trainer):
        """The adapter's tensors, as a client downloads them."""
        path = trainer.save_weights_external("export").result(PATIENCE).path
        urls = self.rest.get_external_weights_urls(path).result(PATIENCE).urls
        return load(fetch(urls["adapter_model.safetensors"])[2])

    @contextmanager
    def client(self, url=None, key=KEY):
        service = tinker.ServiceClient(base_url=url or self.url, api_key=key)
        try:
            yield service
        finally:
            service.close("success").result(PATIENCE)

    def trainer(self, service, seed=0, rank=4, **options):
        return service.create_lora_training_client(self.model, rank=rank, seed=seed, **options).result(PATIENCE)


@contextmanager
def serving(model, folder, *flags, command=("-m", "burnish"), key=KEY):
    """While it runs, the SDK's variables point at it, so that no client can fall back on the hosted service."""
    words = ["serve", "--model_name_or_path", model, "--port", "0", "--output_dir", "kept", "--bf16", "false"]
    with running([sys.executable, *command, *words, "--use_cpu", *flags], folder, TINKER_API_KEY=key) as job:
        job.until(lambda: re.search(r"Serving on \S+\n", job.output()))
        url = re.search(r"Serving on (\S+)", job.output())[1]
        variables = {"TINKER_BASE_URL": url, "TINKER_API_KEY": KEY, "TINKER_TELEMETRY": "0", "no_proxy": "127.0.0.1"}
        with mock.patch.dict(os.environ, variables):
            yield Server(url, model, job)


def fetch(url, body=None, headers=None):
    """The status, the content type and the body."""
    try:
        reply = urllib.request.urlopen(urllib.request.Request(url, body, headers or {}), timeout=PATIENCE)
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        return reply.status, reply.headers["Content-Type"], reply.read()


@contextmanager
def relay(server, meddle):
    """The URL of a faulty network in front of the server. `meddle(route, body, send)` returns what `send` does."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"])) if self.command == "POST" else None
            headers = {
                name: self.headers[name] for name in ("X-API-Key", "Content-Type", "Accept") if self.headers[name]
            }
            route = self.path.rpartition("/")[2]
            status, kind, reply = meddle(route, body, lambda body: fetch(server.url + self.path, body, headers))
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as network:
        threading.Thread(target=network.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{network.server_port}"
        finally:
            network.shutdown()


def datum(tokens, **columns):
    """Every token but the first is a target. Without columns, each has weight 1."""
    inputs = {"target_tokens": tokens[1:], **(columns or {"weights": [1.0] * (len(tokens) - 1)})}
    return types.Datum(model_input=types.ModelInput.from_ints(tokens[:-1]), loss_fn_inputs=inputs)


def lettered(texts=TEXTS):
    return letter_tokenizer()(texts)["input_ids"]


def training_data(texts=TEXTS):
    return [datum(tokens) for tokens in lettered(texts)]


def train_steps(trainer, steps, data=None, adam=ADAM):
    """Each step's loss. All requests are sent before the first result is read."""
    data = data or training_data()
    sent = [(trainer.forward_backward(data, "cross_entropy"), trainer.optim_step(adam)) for _ in range(steps)]
    return [(scored.result(PATIENCE), stepped.result(PATIENCE))[0].metrics["loss:sum"] for scored, stepped in sent]


def resumed_from_autosave(server, service, trainer):
    path = server.rest.get_training_run(trainer.model_id).result(PATIENCE).last_checkpoint.tinker_path
    assert "/weights/autosave-" in path
    return service.create_training_client_from_state_with_optimizer(path).result(PATIENCE)


def logprobs(trainer, data):
    outputs = trainer.forward(data, "cross_entropy").result(PATIENCE).loss_fn_outputs
    return [np.array(output["logprobs"].tolist()) for output in outputs]


def plain_logprobs(model, tokens):
    with torch.no_grad():
        scores = model(torch.tensor([tokens[:-1]])).logits[0].log_softmax(-1)
    return scores[range(len(tokens) - 1), tokens[1:]].numpy()


def assert_same(found, expected, tolerance=0.0):
    assert any(tensor.any() for name, tensor in expected.items() if "lora_B" in name), "nothing was learnt"
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


def assert_ranks_train_as_one_process_does(model, folder, *flags, stop=signal.SIGTERM, **options):
    """Also that the ranks resume from a checkpoint, sample from what they trained, and save and stop when told to."""
    with serving(model, folder, "--num_processes", "2", *flags, **options) as server:
        with server.client() as service:
            trainer = server.trainer(service)
            losses, path = train_steps(trainer, 3), trainer.save_state("half").result(PATIENCE).path
            trainer = service.create_training_client_from_state_with_optimizer(path).result(PATIENCE)
            losses += train_steps(trainer, 3)
            assert losses[-1] < 0.8 * losses[0]
            weights = server.weights(trainer)
            sampler = trainer.save_weights_and_get_sampling_client().result(PATIENCE)
            scored = sampler.compute_logprobs(types.ModelInput.from_ints(lettered()[0])).result(PATIENCE)
            np.testing.assert_allclose(scored[1:], logprobs(trainer, training_data()[:1])[0], atol=1e-4)
        trainer = resumed_from_autosave(server, tinker.ServiceClient(), trainer)
        train_steps(trainer, 1)
        assert {host.removeprefix("::ffff:") for host in server.job.listening()} == {"127.0.0.1"}
        server.job.process.send_signal(stop)
        assert server.job.finish(60) == 128 + stop, server.job.output()
        assert "Stopped." in server.job.output()
    (folder / "alone").mkdir()
    (folder / "kept").rename(folder / "alone" / "kept")
    with serving(model, folder / "alone") as server, server.client() as service:
        alone = server.trainer(service)
        np.testing.assert_allclose(losses, train_steps(alone, 6), rtol=1e-4)
        assert_same(weights, server.weights(alone), 1e-3)
        resumed = resumed_from_autosave(server, service, trainer)
        np.testing.assert_allclose(train_steps(resumed, 2), train_steps(alone, 3)[1:], rtol=1e-3)
