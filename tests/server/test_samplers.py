import asyncio
import base64
import io

import numpy as np
import peft
import pytest
import torch
import transformers
from pictured import noise, save_seeing, small_processor
from tinker.proto.response_conv import deserialize_sample_response
from tiny import save_lettered

from burnish import InputError, Sequence
from burnish.learner.adapters import Adam
from burnish.model.lora import Lora
from burnish.sampling.engine.model_runner import ModelRunner
from burnish.server import adapter_pool
from burnish.server.hosted_model import HostedModel
from burnish.server.tinker.sampling import read_sample
from burnish.server.tinker.sampling_sessions import SamplingSessions

PROMPT = [5, 9, 14, 20]


@pytest.fixture(scope="module")
def hosted(tmp_path_factory):
    hosted = HostedModel(save_lettered(tmp_path_factory.mktemp("model")), {"device": "cpu", "bf16": False})
    hosted.create("m", Lora(2, seed=0))
    return hosted


@pytest.fixture(scope="module")
def samplers(hosted):
    return sessions_on(hosted)


def sessions_on(hosted):
    samplers = SamplingSessions({"model": hosted}, capacity=16)
    samplers.add("base", "model", None)
    return samplers


def trained(hosted):
    hosted.run("m", [Sequence(PROMPT, [3], [7], {"weights": [1]})], "cross_entropy", {}, learn=True)
    hosted.step("m", Adam(0.01))
    return hosted.adapter("m")


def text(tokens):
    return {"type": "encoded_text", "tokens": tokens}


def targets(data, shape, **sparse):
    return {"target_prompt_logprobs": {"data": data, "dtype": "int64", "shape": shape, **sparse}}


async def ask(samplers, name="base", chunks=None, options=None, **params):
    body = {"prompt": {"chunks": chunks or [text(PROMPT)]}, "sampling_params": {"max_tokens": 6, "stop": []} | params}
    return deserialize_sample_response(await samplers.sample(name, read_sample(body | (options or {}))))


def together(*calls):
    async def run():
        return await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), 60)

    return asyncio.run(run())


def one(*args, **params):
    return asyncio.run(ask(*args, **params)).sequences[0]


@torch.no_grad()
def plain(model, tokens, temperature=1.0, **inputs):
    return (model(input_ids=torch.tensor([tokens]), **inputs).logits[0, :-1] / temperature).log_softmax(-1)


def picked(table, tokens):
    return table[range(len(tokens)), tokens]


@pytest.mark.parametrize("source", ["base", "memory", "folder"])
def test_logprobs_are_the_plain_models(hosted, samplers, tmp_path, source):
    model = transformers.AutoModelForCausalLM.from_pretrained(hosted.name)
    if source != "base":
        adapter = trained(hosted)
        hosted.save("m", tmp_path, optimizer=False)
        samplers.add_snapshot(source, "model", adapter if source == "memory" else adapter_pool.read_adapter(tmp_path))
        model = peft.PeftModel.from_pretrained(model, tmp_path)
        trained(hosted)
    options = {"num_samples": 2, "prompt_logprobs": True, "topk_prompt_logprobs": 3, "topk_sample_logprobs": 2}
    reply = asyncio.run(ask(samplers, source, options=options, temperature=0.7, seed=0))
    assert reply.sequences[0].tokens != reply.sequences[1].tokens
    for sample in reply.sequences:
        table = plain(model, PROMPT + sample.tokens, 0.7)[3:]
        np.testing.assert_allclose(sample.logprobs, picked(table, sample.tokens), atol=1e-4)
        np.testing.assert_allclose(sample.topk_logprobs_np.logprobs, table.topk(2).values, atol=1e-4)
    table = plain(model, PROMPT)
    assert reply.prompt_logprobs[0] is reply.topk_prompt_logprobs[0] is None
    np.testing.assert_allclose(reply.prompt_logprobs[1:], picked(table, PROMPT[1:]), atol=1e-4)
    assert [[token for token, _ in row] for row in reply.topk_prompt_logprobs[1:]] == table.topk(3).indices.tolist()


def test_only_the_asked_end_of_a_prompt_is_scored(samplers):
    whole, end, single = together(
        ask(samplers, options={"prompt_logprobs": True}),
        ask(samplers, options={"prompt_logprobs": True, "prompt_logprobs_last_n": 1}),
        ask(samplers, chunks=[text([5])], options={"prompt_logprobs": True, "topk_prompt_logprobs": 2}),
    )
    assert end.prompt_logprobs == [None, None, None, pytest.approx(whole.prompt_logprobs[-1], abs=1e-5)]
    assert single.prompt_logprobs == single.topk_prompt_logprobs == [None]


def test_a_seed_fixes_the_tokens_and_none_gives_fresh_ones(samplers):
    replies = together(*(ask(samplers, seed=seed, max_tokens=12) for seed in (None, -3, None, -3)))
    fresh, first, other, second = (reply.sequences[0].tokens for reply in replies)
    assert first == second == one(samplers, seed=-3, max_tokens=12).tokens
    assert fresh != other


def test_each_extreme_filter_is_greedy(samplers):
    settings = [{"temperature": 0}, {"temperature": 1e-60}, {"top_k": 1}, {"top_p": 1e-60}]
    replies = together(*(ask(samplers, **setting) for setting in settings))
    assert len({tuple(reply.sequences[0].tokens) for reply in replies}) == 1


def test_stops_end_a_sample_and_stay_in_it(hosted, samplers, monkeypatch):
    free = one(samplers, seed=1, max_tokens=10)
    assert (len(free.tokens), free.stop_reason) == (10, "length")
    word = hosted.chat.decode(free.tokens[2:5], verbatim=True)
    for stop in (word, ["never", word], [free.tokens[4]]):
        stopped = one(samplers, seed=1, max_tokens=10, stop=stop)
        assert (stopped.tokens, stopped.stop_reason) == (free.tokens[:5], "stop")
    monkeypatch.setattr(hosted.chat, "stop_tokens", frozenset([free.tokens[1]]))
    assert [len(one(samplers, seed=1, stop=stop).tokens) for stop in (None, word, [])] == [2, 2, 6]


def test_a_sample_ends_at_the_length_limit(hosted, samplers, monkeypatch):
    monkeypatch.setattr(hosted, "max_length", 7)
    assert [len(one(samplers, max_tokens=limit).tokens) for limit in (None, 10**30)] == [3, 3]


def test_bad_requests_leave_the_others_alone(samplers):
    faults = {
        "token id 1000000000000000000000": ask(samplers, chunks=[text([10**21])]),
        "empty": ask(samplers, chunks=[text([])]),
        "temperature": ask(samplers, temperature=float("nan")),
        "top_p": ask(samplers, top_p=0),
        "max_tokens": ask(samplers, max_tokens=0),
        "stop holds": ask(samplers, stop=[-1]),
        "stop takes": ask(samplers, stop=[""]),
        "min_p": ask(samplers, min_p=0.1),
        "malformed": ask(samplers, seed="x"),
        "prompt_alt_tokens_k": ask(samplers, options={"prompt_alt_tokens_k": 2}),
        "shape [3, K]": ask(samplers, options=targets([1, 2], [2, 1])),
        "holds 2 numbers": ask(samplers, options=targets([1, 2], [3, 1])),
        "token id -2": ask(samplers, options=targets([1, 2, -2], [3, 1])),
        "names no token": ask(samplers, options=targets([-1] * 3, [3, 1])),
        "indices do not fit": ask(samplers, options=targets([1], [3, 1], sparse_crow_indices=[0, 0, 0, 10**21])),
        "topk_prompt_logprobs": ask(samplers, options={"topk_prompt_logprobs": 10**6}),
        "no sampling session": ask(samplers, "nobody"),
    }
    good, *errors = together(ask(samplers, seed=2), *faults.values())
    assert good.sequences[0].tokens == one(samplers, seed=2).tokens
    for words, error in zip(faults, errors, strict=True):
        assert isinstance(error, InputError) and words in str(error)


def test_a_failed_batch_fails_only_its_cause(samplers, monkeypatch):
    prefill, sizes = ModelRunner._prefill, []

    def failing(self, prefills, path):
        sizes.append(len(prefills))
        if any(each.text.tokens[0] == 13 for each in prefills):
            raise torch.AcceleratorError
        prefill(self, prefills, path)

    monkeypatch.setattr(ModelRunner, "_prefill", failing)
    good, bad = together(ask(samplers, seed=2), ask(samplers, chunks=[text([13, 4])]))
    assert sizes == [2, 1, 1] and isinstance(bad, torch.AcceleratorError)
    assert good.sequences[0].tokens == one(samplers, seed=2).tokens


@pytest.mark.parametrize("paged", [True, False], ids=["engine", "generate"])
def test_logits_that_are_not_finite_fail_their_own_request_alone(tmp_path, monkeypatch, paged):
    monkeypatch.setattr("burnish.model.checks.Capabilities.supports_paged_cache", paged)
    folder = save_lettered(tmp_path, tie_word_embeddings=False)
    samplers = sessions_on(hosted := HostedModel(folder, {"device": "cpu", "bf16": False}))
    alone = one(samplers, seed=2)
    assert 13 not in alone.tokens
    hosted.base().model.get_input_embeddings().weight.data[13] = torch.nan
    before, bad, after = together(
        ask(samplers, seed=2), ask(samplers, chunks=[text([*PROMPT[:2], 13, 4, 4, 4])]), ask(samplers, seed=2)
    )
    assert isinstance(bad, InputError) and "not finite" in str(bad)
    assert before.sequences[0].tokens == after.sequences[0].tokens == alone.tokens


def test_many_adapters_take_turns_on_a_few_slots_that_share_the_base(hosted, monkeypatch):
    built, build = [], adapter_pool.AdapterSlot
    monkeypatch.setattr(adapter_pool, "AdapterSlot", lambda *args: built.append(build(*args)) or built[-1])
    monkeypatch.setattr(adapter_pool, "MAX_SLOTS", 2)
    monkeypatch.setattr(hosted, "pool", adapter_pool.AdapterPool(hosted.base))
    samplers, names = sessions_on(hosted), list("abcde")
    for name in names:
        samplers.add_snapshot(name, "model", trained(hosted))
    alone = [one(samplers, name, seed=0).logprobs for name in names]
    assert len(built) == 1 and len(set(map(tuple, alone))) == len(names)
    replies = together(*(ask(samplers, name, seed=0) for name in names * 2))
    np.testing.assert_allclose([reply.sequences[0].logprobs for reply in replies], alone * 2, atol=1e-4)
    assert len(built) == 2
    own = {p.data_ptr() for name, p in built[0].policy.model.named_parameters() if ".lora_" not in name}
    assert own == {p.data_ptr() for p in hosted.base().model.parameters()}


def test_an_image_is_what_the_processor_makes_of_it(tmp_path):
    processor, image = small_processor(), noise(0)
    samplers = sessions_on(HostedModel(save_seeing(tmp_path, processor), {"device": "cpu", "bf16": False}))
    inputs = processor(text=["Look:<image> What?"], images=[[image]], add_special_tokens=False, return_tensors="pt")
    tokens = inputs.pop("input_ids")[0].tolist()
    before, after = (processor.tokenizer.encode(words, add_special_tokens=False) for words in ("Look:", " What?"))
    image.save(file := io.BytesIO(), "png")
    chunk = {"type": "image", "format": "png", "data": base64.b64encode(file.getvalue()).decode()}
    count = len(tokens) - len(before + after)
    reply, wrong = together(
        *(
            ask(
                samplers,
                "base",
                [text(before), chunk | {"expected_tokens": n}, text(after)],
                {"prompt_logprobs": True},
                seed=0,
            )
            for n in (count, count + 1)
        )
    )
    assert isinstance(wrong, InputError) and f"makes {count} tokens" in str(wrong)
    model, (sample,) = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path), reply.sequences
    del inputs["attention_mask"]
    whole = tokens + sample.tokens
    expected = picked(plain(model, whole, **inputs), whole[1:])
    np.testing.assert_allclose(reply.prompt_logprobs[1:] + sample.logprobs, expected, atol=1e-4)
