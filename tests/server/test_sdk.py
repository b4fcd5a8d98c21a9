"""The real SDK against one real server process."""

import asyncio
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager

import numpy as np
import peft
import pytest
import tinker
import torch
import transformers
from serving import (
    ADAM,
    PATIENCE,
    assert_same,
    datum,
    fetch,
    lettered,
    logprobs,
    plain_logprobs,
    relay,
    serving,
    train_steps,
    training_data,
)
from tinker import types
from tiny import save_lettered

MAX_BYTES = 100_000


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    with serving(save_lettered(folder / "model"), folder, "--max_request_bytes", str(MAX_BYTES)) as server:
        yield server


@pytest.fixture
def service(server):
    with server.client() as service:
        yield service


@pytest.fixture(scope="module")
def clean(server):
    """The weights after two steps."""
    with server.client() as service:
        trainer = server.trainer(service)
        train_steps(trainer, 2)
        return server.weights(trainer)


@contextmanager
def refused(message):
    start = time.monotonic()
    with pytest.raises((tinker.TinkerError, ValueError), match=message):
        yield
    assert time.monotonic() - start < 20  # the SDK retries for minutes what it takes for a passing fault


def test_a_supervised_loop_learns_and_the_sampler_says_what_was_taught(server, service):
    trainer, (tokens,) = server.trainer(service, rank=8), lettered(["the quick brown fox"])
    losses = train_steps(trainer, 20, [datum(tokens)])
    assert losses[-1] < losses[0] / 20
    sampler = trainer.save_weights_and_get_sampling_client().result(PATIENCE)
    params = types.SamplingParams(max_tokens=len(tokens) - 3, temperature=0)
    (said,) = sampler.sample(types.ModelInput.from_ints(tokens[:3]), 1, params).result(PATIENCE).sequences
    assert list(said.tokens) == tokens[3:]


def test_a_reinforcement_loop_learns(server, service):
    trainer, (prompt, digits) = server.trainer(service), lettered(["go", "0123456789"])
    skipped, means = [0.0] * (len(prompt) - 1), []
    for step in range(10):
        sampler = trainer.save_weights_and_get_sampling_client().result(PATIENCE)
        params = types.SamplingParams(max_tokens=2, seed=step)
        group = sampler.sample(types.ModelInput.from_ints(prompt), 32, params).result(PATIENCE).sequences
        rewards = np.array([np.isin(one.tokens, digits).mean() for one in group])
        data = [
            datum(
                [*prompt, *one.tokens],
                logprobs=[*skipped, *one.logprobs],
                advantages=skipped + [gain] * len(one.tokens),
            )
            for one, gain in zip(group, (rewards - rewards.mean()).tolist(), strict=True)
        ]
        outputs = trainer.forward_backward(data, "importance_sampling").result(PATIENCE).loss_fn_outputs
        for one, output in zip(group, outputs, strict=True):
            np.testing.assert_allclose(output["logprobs"].tolist()[len(skipped) :], one.logprobs, atol=1e-4)
        trainer.optim_step(ADAM).result(PATIENCE)
        means.append(rewards.mean())
    assert means[0] < 0.3 and means[-1] > 0.7


def test_a_custom_loss_has_the_gradient_of_its_formula(server, service):
    def squares(data, scores):
        return sum((score + 5).square().sum() for score in scores), {}

    custom, by_hand = server.trainer(service), server.trainer(service)
    before = logprobs(by_hand, training_data())
    slopes = [-2 * (scores + 5) for scores in before]
    assert np.concatenate(slopes).min() < 0 < np.concatenate(slopes).max()
    weighted = [datum(tokens, weights=slope.tolist()) for tokens, slope in zip(lettered(), slopes, strict=True)]
    by_hand.forward_backward(weighted, "cross_entropy").result(PATIENCE)
    custom.forward_backward_custom(training_data(), squares).result(PATIENCE)
    for trainer in (custom, by_hand):  # with so large an eps, the step is in proportion to the gradient
        trainer.optim_step(types.AdamParams(learning_rate=1.0, eps=1e4)).result(PATIENCE)
    assert_same(server.weights(custom), server.weights(by_hand), 1e-7)
    assert (
        np.square(np.concatenate(logprobs(custom, training_data())) + 5).sum()
        < np.square(np.concatenate(before) + 5).sum()
    )


def test_repeated_submissions_count_once(server, clean):
    arrivals = Counter()

    def repeat(route, body, send):
        arrivals[route] += 1
        if route in ("create_model", "forward_backward", "optim_step", "save_weights_external"):
            send(body)
        is_lost = (route, arrivals[route]) == ("forward_backward", 1)
        return (503, "application/json", b"{}") if is_lost else send(body)

    with relay(server, repeat) as url, server.client(url) as service:
        trainer = server.trainer(service)
        train_steps(trainer, 2)
        assert_same(server.weights(trainer), clean)
    assert arrivals["forward_backward"] == 3


def test_submissions_that_arrive_in_reverse_run_in_order(server, service, clean, monkeypatch):
    trainer, sent = server.trainer(service), []

    @asynccontextmanager
    async def last_first(turn, *_):
        while len(sent) < 3 - turn:
            await asyncio.sleep(0.01)
        yield
        sent.append(turn)

    monkeypatch.setattr(trainer, "_take_turn", last_first)
    train_steps(trainer, 2)
    assert sent == [3, 2, 1, 0]
    assert_same(server.weights(trainer), clean)


def test_rejected_submissions_are_explained_and_leave_no_trace(server, service, clean):
    trainer = server.trainer(service)
    train_steps(trainer, 1)
    faults = [
        ("987654", [*training_data(), datum([5, 987654, 6])], "cross_entropy"),
        ("987654", [*training_data(), datum([5, 6, 987654])], "cross_entropy"),
        ("weights", [*training_data(), datum([5, 6], weights=[float("nan")])], "cross_entropy"),
        ("advantages", training_data(), "ppo"),
        ("gspo", training_data(), "gspo"),
        ("max_request_bytes", [datum([5] * MAX_BYTES)], "cross_entropy"),
    ]
    for message, data, loss in faults:
        with refused(message):
            trainer.forward_backward(data, loss).result(PATIENCE)
    with refused("cannot name a checkpoint"):
        trainer.save_state("../outside").result(PATIENCE)
    with refused("beta1"):
        trainer.optim_step(types.AdamParams(beta1=2)).result(PATIENCE)
    train_steps(trainer, 1)
    assert_same(server.weights(trainer), clean)


SPLIT = {"by count": [datum([5, 6 + n % 9]) for n in range(1100)], "by size": [datum([5, 6, 7] * 20)] * 130}


@pytest.mark.parametrize("place", [0, 60, 1100])
@pytest.mark.parametrize("split", SPLIT)
def test_a_split_batch_with_one_bad_datum_counts_not_at_all(server, service, clean, split, place):
    trainer, batch = server.trainer(service), [*SPLIT[split][:place], datum([5, 987654]), *SPLIT[split][place:]]
    assert len(list(trainer._chunked_requests_generator(batch))) > 1
    scored, stepped = trainer.forward_backward(batch, "cross_entropy"), trainer.optim_step(ADAM)
    with refused("987654"):
        scored.result(PATIENCE)
    with refused("No step was taken"):
        stepped.result(PATIENCE)
    # Good batches count, both before and after the refused one.
    for batches in [training_data(), batch], [batch, training_data()]:
        for data in batches:
            trainer.forward_backward(data, "cross_entropy")
        trainer.optim_step(ADAM).result(PATIENCE)
    assert_same(server.weights(trainer), clean)


def test_the_parts_beside_an_oversized_datum_do_not_count(server, service, clean):
    trainer = server.trainer(service)
    scored = trainer.forward_backward([*training_data(), datum([5] * MAX_BYTES), *training_data()], "cross_entropy")
    with refused("No step was taken"):
        trainer.optim_step(ADAM).result(PATIENCE)
    with refused("max_request_bytes.*is undone"):
        scored.result(PATIENCE)
    train_steps(trainer, 2)
    assert_same(server.weights(trainer), clean)


def test_a_client_that_closes_can_resume_its_steps(server, service, clean):
    with server.client() as leaving:
        trainer = server.trainer(leaving)
        train_steps(trainer, 1)
    (found,) = server.rest.list_checkpoints(trainer.model_id).result(PATIENCE).checkpoints
    assert found.checkpoint_id == "weights/autosave-000001" and found.expires_at
    resumed = service.create_training_client_from_state_with_optimizer(found.tinker_path).result(PATIENCE)
    train_steps(resumed, 1)
    assert_same(server.weights(resumed), clean)


def test_inflight_samplers_follow_their_own_models_latest_save(server, service):
    def scores(sampler):
        return sampler.compute_logprobs(types.ModelInput.from_ints(lettered()[0])).result(PATIENCE)[1:]

    def sampler(trainer, kind):
        return trainer.save_weights_and_get_sampling_client(kind=kind, record_stability_info=True).result(PATIENCE)

    trainer = server.trainer(service)
    first = sampler(trainer, "inflight")
    other, before = sampler(server.trainer(service), "inflight"), scores(first)
    train_steps(trainer, 1)
    assert scores(first) == before
    *_, last = [sampler(trainer, kind) for kind in ["inflight", "snapshot"] * 17]  # more than --max_samplers
    after = logprobs(trainer, training_data()[:1])[0]
    assert np.abs(after - before).max() > 0.1
    for following in (first, last):
        np.testing.assert_allclose(scores(following), after, atol=1e-4)
    assert scores(other) == before


def test_eight_clients_at_once_get_what_each_gets_alone(server):
    def work(seed):
        with server.client() as service:
            trainer, texts = server.trainer(service, seed, rank=2 + seed % 3), ["ab" * (seed + 1), f"client {seed}"]
            losses = train_steps(trainer, 2, training_data(texts))
            sampler = trainer.save_weights_and_get_sampling_client().result(PATIENCE)
            prompt, params = types.ModelInput.from_ints(lettered(texts)[0]), types.SamplingParams(max_tokens=6, seed=1)
            samples = sampler.sample(prompt, 2, params).result(PATIENCE).sequences
            return losses, [list(sample.tokens) for sample in samples], server.weights(trainer)

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(work, range(8)))
    for found, alone in zip(together, map(work, range(8)), strict=True):
        assert found[:2] == alone[:2]
        assert_same(found[2], alone[2])


@pytest.mark.parametrize("is_sparse", [False, True])
def test_named_prompt_targets_get_the_plain_models_logprobs(server, service, is_sparse):
    tokens, sampler = lettered()[0], service.create_sampling_client(base_model=server.model).result(PATIENCE)
    ids = torch.full((len(tokens) - 1, 3), -1)
    ids[2], ids[-1] = torch.tensor([0, 9, 9]), torch.tensor([-1, 7, -1])
    wanted = types.TensorData.from_torch_sparse(ids, pad_value=-1) if is_sparse else types.TensorData.from_torch(ids)
    prompt, params = types.ModelInput.from_ints(tokens), types.SamplingParams(max_tokens=1, temperature=0.5)
    found = sampler.sample(prompt, 1, params, target_prompt_logprobs=wanted).result(PATIENCE).target_prompt_logprobs
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained(server.model)(torch.tensor([tokens[:-1]])).logits
    assert (found.sparse_crow_indices is not None) == is_sparse
    torch.testing.assert_close(found.to_torch(), logits[0].log_softmax(-1).gather(1, ids.clamp(min=0)) * (ids >= 0))


def test_a_wrong_key_is_refused_everywhere_but_at_health(server):
    with refused("key is wrong"):
        server.trainer(tinker.ServiceClient(base_url=server.url, api_key="tml-wrong"))
    statuses = [fetch(f"{server.url}/api/v1/{route}")[0] for route in ("healthz", "checkpoints", "training_runs")]
    assert statuses == [200, 401, 401]
    assert server.job.listening() == {"127.0.0.1"}


@pytest.mark.parametrize(("broken", "message"), [("forward_backward", "(?i)protobuf"), ("optim_step", "JSON")])
def test_a_malformed_body_is_refused(server, broken, message):
    def cut(route, body, send):
        return send(body[: len(body) // 2] if route == broken else body)

    with relay(server, cut) as url, server.client(url) as service:
        trainer = server.trainer(service)
        with refused(message):
            train_steps(trainer, 1)


def test_only_the_listed_model_and_its_tokens_are_served(server, service):
    with refused("some/other"):
        service.create_lora_training_client("some/other").result(PATIENCE)
    sampler = service.create_sampling_client(base_model=server.model).result(PATIENCE)
    with refused("987654"):
        sampler.sample(types.ModelInput.from_ints([987654]), 1, types.SamplingParams(max_tokens=1)).result(PATIENCE)


def test_checkpoints_are_listed_described_and_deleted(server, service):
    trainer, rest = server.trainer(service, train_mlp=False), server.rest
    state = trainer.save_state("a", ttl_seconds=3600).result(PATIENCE).path
    sampling = trainer.save_weights_for_sampler("a").result(PATIENCE).path

    def listed():
        return rest.list_checkpoints(trainer.model_id).result(PATIENCE).checkpoints

    assert [(c.tinker_path, c.checkpoint_type, bool(c.expires_at)) for c in listed()] == [
        (sampling, "sampler", False),
        (state, "training", True),
    ]
    assert rest.list_user_checkpoints(limit=1, offset=1).result(PATIENCE).checkpoints == listed()[1:]
    (run,) = rest.list_training_runs(limit=1).result(PATIENCE).training_runs
    assert run == rest.get_training_run_by_tinker_path(state).result(PATIENCE)
    assert (run.base_model, run.last_checkpoint.tinker_path) == (server.model, state)
    info = rest.get_weights_info_by_tinker_path(state).result(PATIENCE)
    assert (info.lora_rank, info.train_attn, info.train_mlp) == (4, True, False)
    rest.set_checkpoint_ttl_from_tinker_path(state, None).result(PATIENCE)
    with refused("exists. Choose another name, or delete it"):
        trainer.save_weights_for_sampler("a").result(PATIENCE)
    unused = service.create_sampling_client(sampling).result(PATIENCE)
    rest.delete_checkpoint_from_tinker_path(sampling).result(PATIENCE)
    with refused("was deleted"):
        unused.compute_logprobs(types.ModelInput.from_ints([5, 6])).result(PATIENCE)
    assert [(c.tinker_path, c.expires_at) for c in listed()] == [(state, None)]
    with refused("no checkpoint"):
        service.create_sampling_client(sampling).result(PATIENCE)


def test_a_link_opens_only_its_own_file(server, service):
    rest, path = server.rest, server.trainer(service).save_weights_external("a").result(PATIENCE).path
    url = rest.get_external_weights_urls(path).result(PATIENCE).urls["adapter_config.json"]
    assert fetch(url)[0] == 200
    changes = [("config.json", "model.safetensors"), ("expires=", "expires=9"), ("signature=", "signature=%C3%A9")]
    assert [fetch(url.replace(*change))[0] for change in changes] == [403] * 3
    rest.delete_checkpoint_from_tinker_path(path).result(PATIENCE)
    assert fetch(url)[0] == 403


def test_the_tinker_command_downloads_an_adapter_that_peft_loads(server, service, tmp_path):
    trainer = server.trainer(service)
    train_steps(trainer, 2)
    path = trainer.save_weights_for_sampler("final").result(PATIENCE).path
    command = [sys.executable, "-m", "tinker.cli", "checkpoint", "download", path, "--output", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    (config,) = tmp_path.rglob("adapter_config.json")
    model = peft.PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(server.model), config.parent
    )
    for tokens, found in zip(lettered(), logprobs(trainer, training_data()), strict=True):
        np.testing.assert_allclose(found, plain_logprobs(model, tokens), atol=1e-4)
