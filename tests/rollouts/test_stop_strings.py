"""Stop strings: where a completion ends, and what trainers, rewards and episodes make of one that ends so."""

import string

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from agents import END, START, add, agent_tokenizer, build, call, model_for, play, text, user
from hypothesis import given
from hypothesis import strategies as st
from tiny import INST

from burnish import Chat, GKDConfig, GRPOConfig, InputError, SamplingParams, StopStrings

LETTERS = list(string.ascii_letters)


@pytest.fixture(scope="module")
def merged():
    return transformers.AutoTokenizer.from_pretrained(INST)


@pytest.fixture(scope="module")
def falling_back():
    """As Llama 2's: bytes for what the vocabulary lacks, and no space at the start of a text."""
    pieces = ["▁", "a", "b", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = tokenizers.models.BPE({piece: index for index, piece in enumerate(pieces)}, [], byte_fallback=True)
    backend, decoders = tokenizers.Tokenizer(model), tokenizers.decoders
    backend.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


def end(tokenizer, strings, ids):
    return SamplingParams(stop_strings=StopStrings(strings, tokenizer)).stop_length(ids)


@pytest.mark.parametrize(
    ("strings", "written", "kept"),
    [
        ("</answer>", "It is <answer>4</answer> or so", "It is <answer>4</answer>"),
        ("he wea", "Mind the weather today", "Mind the weather"),
        (["never", "😀"], "Well 😃 and 😀 then", "Well 😃 and 😀"),
        (f"{START}user", f"Yes user{START}user\nNo", f"Yes user{START}user"),
        (["today", "the"], "Mind the weather today", "Mind the"),
    ],
    ids=["several tokens", "inside a token", "several bytes", "a special token", "the first written"],
)
def test_a_completion_ends_where_transformers_ends_it(merged, strings, written, kept):
    ids = merged.encode(written)
    assert merged.decode(ids[: end(merged, strings, ids)]) == kept
    theirs = transformers.StopStringCriteria(merged, strings)
    assert merged.decode(next(ids[:n] for n in range(1, 99) if theirs(torch.tensor([ids[:n]]), None))) == kept


@given(st.text("ab \né😀", min_size=1), st.lists(st.text("ab \né😀", min_size=1, max_size=2), min_size=1, max_size=2))
def test_the_last_tokens_show_what_the_whole_text_shows(merged, falling_back, written, strings):
    for tokenizer in (merged, falling_back):
        ids, lead = tokenizer.encode(written), tokenizer.encode("b")
        texts = [tokenizer.decode(lead + ids[:n])[1:] for n in range(len(ids) + 1)]
        first = next((n for n, whole in enumerate(texts) if any(each in whole for each in strings)), None)
        assert end(tokenizer, strings, ids) == first


def test_a_string_is_found_after_a_character_in_bytes_and_at_a_leading_space(falling_back):
    assert end(falling_back, ["\n", "ab"], falling_back.encode("😀\na")) == 5
    assert end(falling_back, " a", falling_back.encode(" ab")) == 2


def test_most_tokens_are_not_decoded_twice(merged, monkeypatch):
    strings, ids = StopStrings("</answer>", Chat(merged)), merged.encode("Mind the weather today")
    assert not any(strings.ends(ids[:n]) for n in range(1, len(ids) + 1))
    monkeypatch.setattr(merged, "decode", lambda *_, **__: pytest.fail("decoded again"))
    assert not any(strings.ends(ids[:n]) for n in range(1, len(ids) + 1))


@pytest.mark.parametrize("method", ["GRPO", "RLOO", "PPO", "OnlineDPO", "SDPO", "SDFT", "SSD", "Distillation", "GKD"])
def test_every_trainer_that_samples_trains_through_the_string_and_no_further(method, tmp_path):
    options, arguments = {"generation_kwargs": {"stop_strings": LETTERS, "max_new_tokens": 60}}, {}
    if method in ("Distillation", "GKD"):
        arguments["teacher_model"] = model_for(agent_tokenizer(), seed=1)
    row = {"prompt": user("Go"), "privileged_context": "So"}
    if method == "GKD":
        options["lmbda"], row = 1.0, {"messages": [*user("Go"), {"role": "assistant", "content": "So"}]}
    if method == "SSD":
        options["filter_empty"] = False
    trainer = build(tmp_path, method, options, train_dataset=[row] * 2, **arguments)
    trainer.train()
    assert trainer.trained
    for sequence in trainer.trained:
        holds_letter = [not set(text(trainer, [token])).isdisjoint(LETTERS) for token in sequence.targets]
        assert holds_letter[-1] and not any(holds_letter[:-1])


def test_rewards_get_the_whole_text_and_nothing_counts_as_cut_off(tmp_path):
    options = {"generation_kwargs": {"stop_strings": LETTERS}, "mask_truncated_completions": True}
    trainer = build(tmp_path, options=options)
    trainer.train()
    [scored], log = trainer.scored, trainer.state.log_history[0]
    assert [turns[0]["content"][-1] in LETTERS for turns in scored.completions] == [True, True]
    assert log["completions/clipped_ratio"] == 0 and log["grad_norm"] > 0


def test_a_turn_that_ends_at_a_string_is_closed_for_the_next_by_an_untrained_stop(tmp_path):
    adding, options = call("add", a=2, b=3), {"generation_kwargs": {"stop_strings": ["</call>", "."]}}
    trainer = play(tmp_path, f"{adding} It is 7", "Five. Or six", options=options, tools=[add])
    [given] = trainer.scored
    assert text(trainer, given.completion_ids[0]) == f"{adding}{END}\n{START}tool\n5{END}\n{START}assistant\nFive."
    assert text(trainer, trainer.trained[0].targets) == f"{adding}Five."
    assert [message["content"] for message in given.completions[0]] == ["", "5", "Five."]
    assert trainer.entry["episodes/ended_by_answer"] == 1


def test_what_a_rollout_func_ends_at_a_string_is_not_cut_off(tmp_path):
    def rollout_func(prompts, trainer):
        written = [trainer.processing_class.encode(each) for each in ("So.", "So")]
        return {"prompt_ids": np.ones((2, 1), int), "completion_ids": written, "logprobs": None}

    trainer = build(tmp_path, options={"generation_kwargs": {"stop_strings": "."}}, rollout_func=rollout_func)
    trainer.train()
    assert trainer.state.log_history[0]["completions/clipped_ratio"] == 0.5


def test_a_resumed_run_names_other_strings_and_not_the_same_ones(tmp_path, caplog):
    def run(strings, resume):
        options = {"generation_kwargs": {"stop_strings": strings}, "max_completion_length": 4, "max_steps": 2}
        trainer = build(tmp_path, options=options | {"save_strategy": "steps", "save_steps": 1})
        trainer.train(resume_from_checkpoint=resume and str(tmp_path / "out" / "checkpoint-1"))
        return "stop_strings was" in caplog.text

    assert [run(("a", "b"), False), run(("a", "b"), True), run(["c"], True)] == [False, False, True]


@pytest.mark.parametrize("strings", ["", ["a", ""], 5, [["a"]], {"a": 1}, "\ud800", "\ufffd"])
@pytest.mark.parametrize("config", [GRPOConfig, GKDConfig])
def test_bad_strings_are_refused_by_name(config, strings, tmp_path):
    with pytest.raises(InputError, match=r"generation_kwargs\['stop_strings'\]"):
        config(str(tmp_path), generation_kwargs={"stop_strings": strings}).validate()


def test_the_library_says_that_strings_need_a_tokenizer():
    with pytest.raises(InputError, match=r"Give StopStrings\(strings, tokenizer\)"):
        SamplingParams(stop_strings=["a"])
    with pytest.raises(InputError, match="needs a tokenizer"):
        StopStrings("a", INST)
