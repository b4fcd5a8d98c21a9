"""A stand-in for `vllm serve`: its routes and its traps, around a tiny model on plain transformers and peft.

The traps: a prefix cache that survives a reload, the model's own stops unless `ignore_eos`, 16 tokens unless
`max_tokens`, raw logprobs unless started otherwise, a context that cuts completions short, a restart that forgets,
and no memory for a reload unless the pause has cleared the cache.
"""

import asyncio
import copy
import json
import multiprocessing
import os
import signal
import socket
import threading
import time
from collections import deque
from contextlib import contextmanager, suppress
from pathlib import Path

import peft
import torch
import transformers
from aiohttp import web

_LOADING = threading.Lock()  # from_pretrained patches torch for the whole process
_DEFAULTS = {"n": 1, "max_tokens": 16, "temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "seed": 0}


def until(holds, seconds=60):
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.005)


def refusal(status, message):
    return web.json_response({"error": {"message": message, "code": status}}, status=status)


class StandIn:
    """`model` is a folder or a model, which is copied. Use it in a `with`, which starts it on a port of its own."""

    def __init__(self, model, **flags):
        is_folder = isinstance(model, str | Path)
        self.base = _load(model) if is_folder else copy.deepcopy(model).eval()
        self.max_model_len, self.max_lora_rank, self.logprobs_mode = 512, 16, "processed_logprobs"
        self.lora = self.dev_mode = self.scale_out = True
        self.sampling_mask, self.authorization = False, None
        self.noise = 0.0  # the size of a fixed error in its logits
        self.token_seconds = 0.0
        self.unapplied = ()  # the kinds of module on which it takes an adapter, and then leaves it out
        self.has_memory = True  # for a reload, once the cache has lent its own
        self.script = None  # of the prompt's ids: the ids to write, whatever the model prefers
        self.is_frozen = False  # it takes connections, and answers nothing
        assert set(flags) <= set(vars(self))
        vars(self).update(flags)
        self.faults = deque()  # each spoils one request: a status, "hang", "drop", "garbage", "abort", or an edit
        self.on_token = None  # called with the stand-in before each token of a sample
        self.routes, self.requests, self.answered = [], [], []  # the last two: bodies that ask for samples
        self._place = _socket(0)  # bound throughout, so that nobody else can take the port while it is dead
        self.port = self._place.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self._thread = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        self._thread.join()
        self._place.close()

    def start(self):
        if self._thread:
            self._thread.join()
        self.forget()
        self._is_dead, listening = False, _socket(self.port)
        listening.listen(512)
        self._thread = threading.Thread(target=asyncio.run, args=(self._serve(listening),), daemon=True)
        self._thread.start()

    def kill(self):
        """From any thread. Every connection breaks, and no further request is answered."""
        self._is_dead = True

    def forget(self):
        """A restart so quick that no connection was refused."""
        self.model, self.adapters, self.label = self.base, {}, "default"
        self.is_paused, self._lends_cache, self._cache = False, False, {}

    def logprobs(self, tokens, adapter=None):
        """[len - 1], of each token after the first, under the weights that it holds now."""
        logits = self._logits(self.adapters[adapter] if adapter else self.model, torch.tensor([list(tokens)]))[0]
        return logits[:-1].log_softmax(-1).gather(-1, torch.tensor(list(tokens))[1:, None])[:, 0]

    async def _serve(self, listening):
        server = web.Server(self._handle, handler_cancellation=True, access_log=None)
        listener = await asyncio.get_running_loop().create_server(server, sock=listening)
        while not self._is_dead:
            await asyncio.sleep(0.01)
        with suppress(OSError):  # a rank that was forked has a copy, which would go on taking connections
            listening.shutdown(socket.SHUT_RDWR)
        listener.close()
        await asyncio.sleep(0.01)
        for connection in server.connections:
            if connection.transport:
                connection.transport.abort()
        await asyncio.sleep(0)

    async def _wait(self, *, for_resume=False):
        while self._is_dead or self.is_frozen or (for_resume and self.is_paused):
            await asyncio.sleep(0.01)

    async def _handle(self, request):
        await self._wait()
        self.routes.append(request.path)
        body = json.loads(await request.text() or "{}")
        routes = {"/health": lambda *_: web.Response(), "/v1/models": self._models}
        if self.scale_out:
            routes["/inference/v1/generate"] = self._generate
        if self.lora:
            routes |= {"/v1/load_lora_adapter": self._load_adapter, "/v1/unload_lora_adapter": self._unload_adapter}
        if self.dev_mode:
            names = "pause resume weight_info update_weight_version collective_rpc reset_prefix_cache"
            routes |= {f"/{name}": getattr(self, f"_{name}") for name in names.split()}
        if self.authorization and request.headers.get("Authorization") != self.authorization:
            return web.json_response({"error": "Unauthorized"}, status=401)
        if request.path not in routes:
            return web.json_response({"detail": "Not Found"}, status=403 if "inference" in request.path else 404)
        reply = routes[request.path](body, request)
        reply = await reply if asyncio.iscoroutine(reply) else reply
        await self._wait()
        return web.json_response(reply) if isinstance(reply, dict) else reply

    def _models(self, *_):
        base = {"id": "base", "max_model_len": self.max_model_len}
        return {"data": [base, *({"id": name, "parent": "base", "max_model_len": None} for name in self.adapters)]}

    def _pause(self, _, request):
        assert request.query["mode"] == "keep", "any other would abort the requests that are under way"
        self.is_paused, self._lends_cache = True, request.query["clear_cache"] == "true"
        return {"status": "paused"}

    def _resume(self, *_):
        self.is_paused = self._lends_cache = False
        return {"status": "resumed"}

    def _weight_info(self, *_):
        return {"weight_version": self.label}

    def _update_weight_version(self, body, _):
        self.label = body["new_version"]
        return {"success": True, "new_version": self.label}

    def _reset_prefix_cache(self, *_):
        self._cache.clear()
        return {"success": True}

    def _collective_rpc(self, body, _):
        assert body["method"] == "reload_weights"
        folder = Path(body["kwargs"]["weights_path"])
        if not any(folder.glob("*.safetensors")):
            return refusal(500, f"Call to collective_rpc method failed: Cannot find any model weights with `{folder}`")
        if body["kwargs"].get("is_checkpoint_format", True):
            if not (self._lends_cache and self.has_memory):
                return refusal(500, "Call to collective_rpc method failed: Updating needs 2 GiB of free device memory")
            try:
                self.model = _load(folder, config=copy.deepcopy(self.base.config))  # a server keeps its own config
            except Exception as error:
                return refusal(500, f"Call to collective_rpc method failed: {error}")
        return {"results": [None]}

    def _load_adapter(self, body, _):
        name, settings = body["lora_name"], Path(body["lora_path"], "adapter_config.json")
        if name in self.adapters and not body.get("load_inplace"):
            return refusal(400, f"The lora adapter '{name}' has already been loaded.")
        if not settings.exists():
            return refusal(404, f"Loading lora {name} failed: No adapter found for {settings.parent}")
        if (rank := json.loads(settings.read_text())["r"]) > self.max_lora_rank:
            return refusal(500, f"LoRA rank {rank} is greater than max_lora_rank {self.max_lora_rank}.")
        with _LOADING:
            self.adapters[name] = peft.PeftModel.from_pretrained(copy.deepcopy(self.model), settings.parent).eval()
        for path, module in self.adapters[name].named_modules():
            if path.endswith(self.unapplied):
                module.scaling["default"] = 0
        return web.Response(text=f"Success: LoRA adapter '{name}' added successfully.")

    def _unload_adapter(self, body, _):
        if self.adapters.pop(body["lora_name"], None) is None:
            return refusal(404, f"The lora adapter '{body['lora_name']}' cannot be found.")
        return web.Response(text="Success")

    async def _generate(self, body, request):
        prompt, name, params = body["token_ids"], body.get("model"), _DEFAULTS | body["sampling_params"]
        is_sample = params.get("prompt_logprobs") is None
        self.requests += [body] * is_sample
        fault = self.faults.popleft() if is_sample and self.faults else None
        if isinstance(fault, int):
            return refusal(fault, "It went wrong")
        if fault == "garbage":
            return web.Response(text='{"choices": [', content_type="application/json")
        if fault == "drop":
            request.transport.abort()
        if fault in ("hang", "drop"):
            await asyncio.Event().wait()
        if name not in (None, "base", *self.adapters):
            return refusal(404, f"The model `{name}` does not exist.")
        if problem := self._problem(prompt, params):
            return refusal(400, problem)
        reply = {"model": name or "base", "choices": await self._choices(prompt, name, params, is_sample)}
        if not is_sample:
            scored = zip(prompt[1:], self.logprobs(prompt, name).tolist(), strict=True)
            reply["prompt_logprobs"] = [None, *({str(token): {"logprob": value}} for token, value in scored)]
        if fault == "abort":
            reply["choices"][0]["finish_reason"] = "abort"
        elif fault:
            fault(reply)
        self.answered += [body] * is_sample
        return reply

    def _problem(self, prompt, params):
        if len(prompt) >= self.max_model_len:
            return f"The decoder prompt is longer than the maximum model length of {self.max_model_len}."
        if max(prompt) >= self.base.config.get_text_config().vocab_size:
            return f"Token id {max(prompt)} is out of vocabulary"
        if params["temperature"] == 0 and params["n"] > 1:
            return "n must be 1 when using greedy sampling"
        if (count := params.get("logprobs") or 0) > 20:
            return f"Requested sample logprobs of {count}, which is greater than max allowed: 20"
        if self.sampling_mask and not params["top_k"]:
            return "sampling distribution replay requires top_k > 0"
        return None

    async def _choices(self, prompt, name, params, is_sample):
        adapter, script = self.adapters.get(name), is_sample and self.script and self.script(prompt)
        own = self.base.generation_config.eos_token_id
        own = [] if params.get("ignore_eos") or own is None else own if isinstance(own, list) else [own]
        stops, limit = (
            {*params.get("stop_token_ids", ()), *own},
            min(params["max_tokens"], self.max_model_len - len(prompt)),
        )
        choices = [_choice(index, self.sampling_mask) for index in range(params["n"])]
        streams = [torch.Generator().manual_seed(params["seed"] + index) for index in range(params["n"])]
        for place in range(limit):
            if not (running := [choice for choice in choices if choice["finish_reason"] == "length"]):
                break
            if is_sample and self.on_token:
                self.on_token(self)
            await asyncio.sleep(self.token_seconds * is_sample)
            await self._wait(for_resume=True)
            rows = torch.tensor([prompt + choice["token_ids"] for choice in running])
            logits = self._logits(adapter or self.model, rows)[:, -1]
            if is_sample and not place:
                logits = self._cache.setdefault((name, *prompt), logits[0]).expand(len(rows), -1)
            for choice, row, raw in zip(running, rows, logits, strict=True):
                processed = _processed(raw, row, params).log_softmax(-1)
                drawn = torch.multinomial(processed.exp(), 1, generator=streams[choice["index"]])
                token = script[place] if script else int(drawn if params["temperature"] else processed.argmax())
                reported = processed if self.logprobs_mode == "processed_logprobs" else raw.log_softmax(-1)
                _add(choice, token, float(reported[token]), processed, self.label)
                choice["logprobs"]["content"][-1]["top_logprobs"] = _top(reported, token, params.get("logprobs") or 0)
                if token in stops:
                    choice["finish_reason"] = "stop"
        return choices

    @torch.no_grad()
    def _logits(self, model, rows):
        logits = model(input_ids=rows, use_cache=False).logits.float()
        return logits + self.noise * torch.arange(logits.shape[-1]).mul(1.7).sin()


@contextmanager
def killed_and_replaced(model, *, after):
    """A stand-in in a process that gets SIGKILL amid a sample, once it has answered so many, and another on its port.

    Yields the address, the first process, and a call that starts the second. Both are forked before the run starts.
    """
    server, forking = StandIn(model), multiprocessing.get_context("fork")
    is_wanted = forking.Event()

    def live(is_first):
        torch.set_num_threads(1)
        if is_first:
            server.on_token = lambda _: len(server.answered) >= after and os.kill(os.getpid(), signal.SIGKILL)
        else:
            is_wanted.wait()
        server.start()
        server._thread.join()

    processes = [forking.Process(target=live, args=(is_first,), daemon=True) for is_first in (True, False)]
    with server._place:
        try:
            for process in processes:
                process.start()
            until(lambda: _listens(server.port))
            yield server.url, processes[0], is_wanted.set
        finally:
            for process in processes:
                process.kill()
                process.join()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _processed(logits, seen, params):
    """In vLLM's order: allowed ids, the penalty, temperature, min_p, top_k, top_p."""
    logits, penalty = logits.clone(), params.get("repetition_penalty", 1.0)
    if allowed := params.get("allowed_token_ids"):
        logits[~torch.isin(torch.arange(len(logits)), torch.tensor(allowed))] = -torch.inf
    logits[seen] = torch.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
    if not params["temperature"]:
        return logits
    logits /= params["temperature"]
    logits[logits.softmax(-1) < params["min_p"] * logits.softmax(-1).max()] = -torch.inf
    if params["top_k"] > 0:
        logits[logits < logits.topk(min(params["top_k"], len(logits))).values[-1]] = -torch.inf
    if params["top_p"] < 1:
        ranked, ranking = logits.softmax(-1).sort(descending=True)
        logits[ranking[ranked.cumsum(-1) - ranked >= params["top_p"]]] = -torch.inf
    return logits


def _choice(index, has_mask):
    lists = {"token_ids": [], "weight_versions": [], "sampling_mask": [] if has_mask else None}
    return {"index": index, "finish_reason": "length", "logprobs": {"content": []}} | lists


def _add(choice, token, logprob, processed, label):
    spans, place = choice["weight_versions"], len(choice["token_ids"])
    if not spans or spans[-1]["version"] != label:
        spans.append({"version": label, "start": place})
    spans[-1]["end"] = place + 1
    choice["token_ids"].append(token)
    choice["logprobs"]["content"].append({"token_id": token, "logprob": logprob})
    if choice["sampling_mask"] is not None:
        choice["sampling_mask"].append(processed.isfinite().nonzero()[:, 0].tolist())


def _top(logprobs, token, count):
    """The token drawn comes first, and takes the place of the last of the likeliest unless it is among them."""
    listed = [*dict.fromkeys([token, *logprobs.topk(count).indices.tolist()])][: max(count, 1)]
    return [{"token_id": each, "logprob": max(float(logprobs[each]), -9999.0)} for each in listed]


def _load(folder, **options):
    with _LOADING:
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options).eval()


def _socket(port):
    made = socket.socket()
    made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    made.bind(("127.0.0.1", port))
    return made
