"""`VLLMSampler` against stand-in servers: what it asks, what it believes, and what it does when they fail."""

import asyncio
import base64
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from peft import LoraConfig
from tiny import letter_tokenizer, tiny_model
from vllm_stand_in import StandIn, until

from burnish import Head, InputError, Learner, Sampler, SamplingParams, Sequence, StopStrings, VLLMSampler
from burnish.errors import SamplerLostError
from burnish.objectives import CrossEntropy
from burnish.runtime.urls import addresses, split_address
from burnish.sampling.base import Affinity
from burnish.sampling.vllm import pool as pool
from burnish.sampling.vllm.client import Server, ServerError

PROMPT, SHORT = [5, 9, 2], SamplingParams(max_tokens=4)
KINDS = pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])


def model(**options):
    return tiny_model(num_hidden_layers=1, **options)


@pytest.fixture
def connect(tmp_path, monkeypatch):
    """A learner, its sampler and their servers. No thread or file may outlast the sampler."""
    monkeypatch.setattr(pool, "_POLL_SECONDS", 0.02)
    with ExitStack() as stack:

        def connect(count=1, *, lora=False, timeout=60, options=None, **flags):
            servers = [stack.enter_context(StandIn(model(**options or {}), **flags)) for _ in range(count)]
            adapter = LoraConfig(r=4, init_lora_weights=False) if lora else None
            learner = Learner(model(**options or {}), peft_config=adapter, device="cpu", bf16=False)
            sampler = VLLMSampler(learner, [s.url for s in servers], weights_dir=tmp_path, timeout=timeout)
            return learner, stack.enter_context(sampler), *servers

        yield connect
    assert not [thread for thread in threading.enumerate() if thread.name == "burnish-vllm"]
    assert not list(tmp_path.iterdir())


def step(learner):
    learner.forward_backward([Sequence.from_completion(PROMPT, [1, 2, 3]).with_columns(weights=1)], CrossEntropy())
    learner.optim_step(learning_rate=0.02)


def gap(learner, completion, prompt=PROMPT, temperature=1.0):
    [scores] = learner.forward([Sequence.from_completion(prompt, completion.tokens)], Head(temperature=temperature))
    return np.abs(scores.logprobs.numpy() - completion.logprobs).max()


def one(sampler, params=SHORT):
    return sampler.generate([PROMPT], params)[0][0]


def tokens(groups):
    return [[completion.tokens.tolist() for completion in group] for group in groups]


@KINDS
def test_after_each_update_the_server_writes_with_the_learners_weights(connect, lora):
    learner, sampler, server = connect(lora=lora)
    for version in range(3):
        completion = one(sampler, SamplingParams(max_tokens=5, temperature=0.7))
        assert completion.versions.tolist() == [version] * 5
        assert gap(learner, completion, temperature=0.7) < 1e-3
        step(learner)
        assert gap(learner, completion, temperature=0.7) > 1e-2, "a stale server would have passed"
    assert len(server.adapters) == lora
    sampler.close()
    assert not server.adapters and not server.is_paused


def test_it_stops_where_the_built_in_sampler_does_and_never_at_the_models_own_stop(connect):
    greedy = SamplingParams(max_tokens=20, temperature=0, repetition_penalty=1.3)
    written = one(Sampler(Learner(model(), device="cpu", bf16=False).policy), greedy).tokens.tolist()
    learner, sampler, server = connect(options={"eos_token_id": written[0]})
    for stops, reason in (((), "length"), ({written[3]}, "stop"), ({written[-1]}, "stop")):
        params = SamplingParams(20, 0, repetition_penalty=1.3, stop_tokens=stops)
        [group] = sampler.generate([PROMPT], params, n=2)
        assert tokens([group]) == tokens(Sampler(learner.policy).generate([PROMPT], params, n=2))
        assert group[0].finish_reason == reason
    named = "temperature top_p top_k min_p repetition_penalty presence_penalty frequency_penalty min_tokens seed"
    assert set(named.split()) < set(server.requests[0]["sampling_params"])


def test_what_a_server_writes_past_a_stop_string_is_dropped(connect):
    _, sampler, server = connect()
    server.sampling_mask, tokenizer = True, letter_tokenizer()
    free = one(sampler, SamplingParams(12, top_k=8, seed=1))
    strings = StopStrings(tokenizer.decode(free.tokens[2:5]), tokenizer)
    cut = one(sampler, SamplingParams(12, top_k=8, seed=1, stop_strings=strings))
    assert (free.finish_reason, cut.finish_reason) == ("length", "stop")
    for name in ("tokens", "logprobs", "candidates", "versions"):
        np.testing.assert_array_equal(getattr(cut, name), getattr(free, name)[:5])


def test_samples_follow_from_the_seed_and_differ_from_each_other(connect):
    _, sampler, server = connect()
    state = sampler.state_dict()
    first, second = (tokens(sampler.generate([PROMPT, PROMPT], SamplingParams(8), n=34)) for _ in range(2))
    assert len({tuple(each) for group in first + second for each in group}) == 4 * 34
    assert max(body["sampling_params"]["n"] for body in server.requests) == 32
    sampler.load_state_dict(state)
    assert tokens(sampler.generate([PROMPT, PROMPT], SamplingParams(8), n=34)) == first


def test_the_set_that_each_token_was_drawn_from_comes_along(connect):
    _, sampler, server = connect()
    params = SamplingParams(max_tokens=6, top_k=8, top_p=0.6)
    assert one(sampler, params).candidates is None
    server.sampling_mask, masks = True, []
    server.faults.append(lambda reply: masks.extend(reply["choices"][0]["sampling_mask"]))
    completion = one(sampler, params)
    assert len(set(map(len, masks))) > 1
    assert list(map(set, completion.candidates.tolist())) == list(map(set, masks))
    with pytest.raises(InputError, match=r"refused a request: .*requires top_k > 0\. Change"):
        one(sampler)


@KINDS
def test_a_request_under_way_outlives_an_update_and_says_which_weights_wrote_what(connect, lora):
    learner, sampler, server = connect(lora=lora, token_seconds=0.02)
    written = []
    server.on_token = written.append
    with ThreadPoolExecutor() as pool:
        pending = pool.submit(asyncio.run, sampler.sample(PROMPT, SamplingParams(max_tokens=200)))
        until(lambda: len(written) > 1)
        step(learner)
        sampler.update()
        assert len(server.adapters) == 2 * lora
        server.token_seconds = 0
        [completion] = pending.result()
    versions = completion.versions
    assert (versions[0], versions[-1]) == (0, 0 if lora else 1) and len(server.requests) == 1


def test_requests_are_balanced_and_those_of_one_affinity_stay_together(connect):
    _, sampler, *servers = connect(3)
    sampler.generate([[token] for token in range(6)], SamplingParams(max_tokens=1), n=40)
    prompts = [sorted(body["token_ids"][0] for body in server.requests) for server in servers]
    assert prompts == [[0, 0, 3, 3], [1, 1, 4, 4], [2, 2, 5, 5]]

    async def episodes():
        affinity = Affinity()
        servers[0].faults.append("hang")
        busy = asyncio.create_task(sampler.sample(PROMPT, SHORT, n=8, affinity=affinity))
        await asyncio.to_thread(until, lambda: not servers[0].faults)
        for _ in range(4):
            await sampler.sample([20], SHORT, affinity=affinity)
            await sampler.sample([21], SHORT)
        busy.cancel()

    asyncio.run(episodes())
    later = [[body["token_ids"] for body in server.answered[4:]] for server in servers]
    assert later == [[[20]] * 4, [[21]] * 2, [[21]] * 2]


def choice(**changes):
    return lambda reply: reply["choices"][0].update(changes)


def logprob(value):
    return lambda reply: reply["choices"][0]["logprobs"]["content"][1].update(logprob=value)


def token(value):
    def edit(reply):
        reply["choices"][0]["token_ids"][1] = reply["choices"][0]["logprobs"]["content"][1]["token_id"] = value

    return edit


FAULTS = [
    (500, "with 500"),
    (429, "with 429"),
    (404, "with 404"),
    ("drop", "connection broke"),
    ("garbage", "not JSON"),
    ("abort", "aborted"),
    (dict.clear, "malformed"),
    (lambda reply: reply["choices"].clear(), "number of samples"),
    (choice(token_ids=[]), "no list of token ids"),
    (choice(logprobs=None), "malformed"),
    (choice(logprobs={"content": []}), "logprobs of other tokens"),
    (choice(finish_reason="stop"), "ends for a reason"),
    (choice(weight_versions=[]), "which weights"),
    (choice(weight_versions=[{"version": "default", "start": 0, "end": 4}]), "other weights"),
    (choice(sampling_mask=[[1]]), "malformed"),
    (choice(sampling_mask=[[]] * 4), "mask rules out"),
    (token(64), "the model lacks"),
    (token(1.5), "no list of token ids"),
    (token(0), "past the end"),
    *((logprob(value), "no drawn token") for value in (float("nan"), -9999.0, 3.0)),
]


def test_a_failed_or_malformed_reply_is_asked_for_again(connect, caplog):
    _, sampler, server = connect()
    params = SamplingParams(max_tokens=4, stop_tokens={0}, seed=1)
    expected = one(sampler, params)
    for fault, words in FAULTS:
        caplog.clear()
        server.faults.append(fault)
        found = one(sampler, params)
        assert words in caplog.text and server.url in caplog.text
        assert np.array_equal(found.tokens, expected.tokens) and np.array_equal(found.logprobs, expected.logprobs)
    assert server.routes.count("/pause") == 1, "a server that still holds the weights is only checked"


def test_a_request_that_always_fails_is_given_up(connect):
    _, sampler, server = connect()
    server.faults.extend([500] * 100)
    with pytest.raises(SamplerLostError, match=r"failed 9 times.*with 500"):
        one(sampler)


def test_a_silent_server_is_given_up_and_a_slow_one_is_not(connect, caplog):
    _, sampler, frozen, slow = connect(2, timeout=2)
    frozen.on_token, slow.token_seconds = lambda server: setattr(server, "is_frozen", True), 0.1
    groups = sampler.generate([PROMPT, PROMPT], SamplingParams(max_tokens=4), n=1)
    assert f"{frozen.url} is left out" in caplog.text and "in time" in caplog.text
    assert (len(groups), len(frozen.answered), len(slow.answered)) == (2, 0, 2)
    started = time.monotonic()
    one(sampler, SamplingParams(max_tokens=25))
    assert time.monotonic() - started > 2 and len(slow.requests) == 3


def test_a_request_that_a_healthy_server_never_ends_is_given_up(connect, caplog):
    _, sampler, stuck, other = connect(2, timeout=2)
    stuck.faults.append("hang")
    one(sampler, SamplingParams(max_tokens=1))
    assert "takes requests and ends none" in caplog.text and len(other.answered) == 1


@KINDS
def test_tokens_of_a_server_that_restarted_unnoticed_are_not_accepted(connect, lora, monkeypatch):
    monkeypatch.setattr(pool, "_POLL_SECONDS", 60)
    learner, sampler, restarted, other = connect(2, lora=lora, timeout=1200)
    step(learner)
    sampler.update()
    restarted.forget()
    assert gap(learner, one(sampler)) < 1e-3
    assert len(restarted.requests) == len(other.answered) == 1


@KINDS
def test_a_server_that_returns_is_updated_and_checked_before_it_gets_a_request(connect, lora, caplog):
    learner, sampler, lost, _ = connect(2, lora=lora)
    lost.kill()
    step(learner)
    sampler.update()
    lost.logprobs_mode = "raw_logprobs"
    lost.start()
    until(lambda: "--logprobs-mode" in caplog.text)
    sampler.generate([PROMPT] * 4, SHORT)
    assert not lost.requests
    lost.logprobs_mode = "processed_logprobs"
    step(learner)
    found = []
    until(lambda: found.append(one(sampler)) or lost.answered)
    assert all(gap(learner, completion) < 1e-3 and completion.version == 2 for completion in found)


def test_a_server_that_was_left_out_keeps_no_adapter_that_was_retired_meanwhile(connect, caplog):
    learner, sampler, silent, _ = connect(2, lora=True, timeout=2)
    silent.is_frozen = True
    step(learner)
    sampler.update()
    silent.is_frozen = False
    until(lambda: f"{silent.url} has the present weights" in caplog.text)
    step(learner)
    sampler.update()
    assert len(silent.adapters) == 1
    sampler.close()
    assert not silent.adapters


def test_a_command_after_a_failed_one_does_not_meet_the_connection_that_the_server_drops():
    async def answer(reader, writer):
        asked = await reader.readuntil(b"\r\n\r\n")
        echo = b"Connection: close\r\n" * (b"Connection: close" in asked)  # as uvicorn does
        writer.write(b"HTTP/1.1 %d -\r\n%bContent-Length: 2\r\n\r\nok" % (500 if b"/fail" in asked else 200, echo))
        await reader.read(1)  # no second request is answered
        writer.close()

    async def commands():
        async with await asyncio.start_server(answer, "127.0.0.1") as listener:
            server = Server(f"127.0.0.1:{listener.sockets[0].getsockname()[1]}")
            try:
                with pytest.raises(ServerError, match="500"):
                    await server.call("/fail")
                return await server.call("/resume")
            finally:
                await server.close()

    assert asyncio.run(commands()) == "ok"


def test_with_none_left_it_waits_for_one_and_then_says_why_it_stops(connect):
    learner, sampler, server = connect(timeout=2)
    server.on_token = lambda _: (
        server.kill(),
        setattr(server, "on_token", None),
        threading.Timer(0.2, server.start).start(),
    )
    assert gap(learner, one(sampler)) < 1e-3 and len(server.requests) == 2
    server.kill()
    with pytest.raises(SamplerLostError, match=rf"usable for 2 s\. {server.url}: it cannot be reached.*Start one"):
        one(sampler)


def test_what_the_user_must_mend_is_not_tried_again(connect):
    _, sampler, server, other = connect(2, max_model_len=128)
    for length in (126, 130):
        with pytest.raises(InputError, match=f"Start it with --max-model-len {length + 4} or more"):
            sampler.generate([[1] * length], SHORT)
    with pytest.raises(InputError, match=r"temperature=2\.5 .* from 0\.01 to 2"):
        one(sampler, SamplingParams(temperature=2.5))
    assert len(server.requests + other.requests) == 2


def test_a_password_is_sent_and_never_shown(tmp_path, caplog):
    learner = Learner(model(), device="cpu", bf16=False)
    with StandIn(model(), authorization="Basic " + base64.b64encode(b"me:SECRET/1").decode()) as server:
        with VLLMSampler(learner, server.url.replace("//", "//me:SECRET%2F1@"), weights_dir=tmp_path) as sampler:
            server.faults.append(500)
            one(sampler)
        with pytest.raises(InputError, match=r"Unauthorized|VLLM_API_KEY") as refusal:
            VLLMSampler(learner, server.url.replace("//", "//me:SECRET@"), weights_dir=tmp_path).__enter__()
    assert server.url in caplog.text and "SECRET" not in caplog.text + str(refusal.value)
    for address in ("me:SECRET@host:1", "http://me:SECRET/1@host", "http://host?key=SECRET", "ftp://me:SECRET@host"):
        with pytest.raises(InputError, match="not valid") as refusal:
            addresses(address)
        assert "SECRET" not in str(refusal.value)


@pytest.mark.parametrize("tail", ["", "/", "/v1", "/v1/", "/v1/completions", "/v1/chat/completions"])
def test_an_address_may_end_as_an_openai_client_takes_it(tail):
    assert split_address(f"sampler:8001{tail}") == ("http://sampler:8001", None)
    assert split_address(f"https://proxy/one{tail}") == ("https://proxy/one", None)
