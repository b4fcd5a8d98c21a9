"""Exact tokens, and on-policy means on-policy: what reaches the learner in GRPO."""

import functools
import json
import math

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from plain import flat_weights, plain_logprobs, seeds
from tiny import GPT2, INST, tiny_model

from burnish import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, Head, InputError, SFTConfig, SFTTrainer

QUIET = {"save_strategy": "no", "disable_tqdm": True, "logging_steps": 1, "bf16": False, "use_cpu": True}
tokenizer_of = functools.cache(transformers.AutoTokenizer.from_pretrained)
texts = st.text("ab é🙂\n", min_size=1, max_size=12).map("Q{}?".format)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(tmp_path_factory.mktemp("run"))


def by_first_token(completion_ids, **_):
    return [ids[0] % 7 for ids in completion_ids]


def grpo(folder, prompts, reward=by_first_token, *, name=INST, model=None, peft_config=None, **options):
    tokenizer = tokenizer_of(name)
    options = QUIET | {"max_steps": 1, "num_generations": 4, "max_completion_length": 6} | options
    return GRPOTrainer(
        model or tiny_model(vocab_size=len(tokenizer)),
        reward,
        GRPOConfig(folder, **options),
        [{"prompt": prompt} for prompt in prompts],
        processing_class=tokenizer,
        peft_config=peft_config,
    )


def train(trainer):
    """Train, and return every sequence that the learner was given."""
    seen, forward_backward = [], trainer.learner.forward_backward

    def watch(units, loss):
        seen.extend(sequence for unit in units for sequence in unit)
        return forward_backward(units, loss)

    trainer.learner.forward_backward = watch
    trainer.train()
    return seen


@settings(max_examples=5)
@given(seed=seeds, contents=st.lists(texts, min_size=2, max_size=2), chat=st.booleans())
def test_the_ids_trained_on_are_the_ids_served_and_sampled(folder, seed, contents, chat):
    tokenizer, expected = tokenizer_of(INST if chat else GPT2), []

    def record(prompts, completion_ids, **_):
        for prompt, ids in zip(prompts, completion_ids, strict=True):
            served = tokenizer.apply_chat_template(prompt, add_generation_prompt=True) if chat else tokenizer(prompt)
            expected.append((served["input_ids"] + ids, ids))
        return by_first_token(completion_ids)

    prompts = [[{"role": "user", "content": content}] for content in contents] if chat else contents
    seen = train(grpo(folder, prompts, record, name=INST if chat else GPT2, seed=seed, max_completion_length=12))
    assert [(sequence.tokens.tolist(), sequence.targets.tolist()) for sequence in seen] == expected
    assert any(tokenizer.encode(tokenizer.decode(ids)) != ids for _, ids in expected), "re-encoding would not show"


@settings(max_examples=5)
@given(turns=st.lists(st.tuples(texts, texts), min_size=1, max_size=3))
def test_each_supervised_turn_follows_the_prompt_that_it_would_be_served(folder, turns):
    tokenizer = tokenizer_of(INST)
    messages = [{"role": r, "content": c} for turn in turns for r, c in zip(("user", "assistant"), turn, strict=True)]
    config = SFTConfig(folder, max_steps=1, assistant_only_loss=True, **QUIET)
    model = tiny_model(vocab_size=len(tokenizer))
    [sequence] = train(SFTTrainer(model, config, train_dataset=[{"messages": messages}], processing_class=tokenizer))
    trained = np.zeros(len(sequence.tokens), dtype=bool)
    for index, (_, answer) in enumerate(turns):
        served = tokenizer.apply_chat_template(messages[: 2 * index + 1], add_generation_prompt=True)["input_ids"]
        whole = [*served, *tokenizer.encode(answer), 2]
        assert sequence.tokens[: len(whole)].tolist() == whole
        trained[len(served) : len(whole)] = True
    assert sequence.trained.tolist() == trained.tolist()


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt2", "lfm2"])
@settings(max_examples=4)
@given(
    seed=seeds,
    sampling=st.sampled_from([{"temperature": 0.5}, {"top_k": 2}, {"top_p": 0.5, "repetition_penalty": 1.5}]),
    iterations=st.integers(1, 2),
    adapter=st.booleans(),
)
def test_the_ratio_is_one_and_the_kl_zero_before_the_first_update(
    folder, architecture, seed, sampling, iterations, adapter
):
    dropout = {"resid_pdrop": 0.3} if architecture == "gpt2" else {"attention_dropout": 0.3}
    model = tiny_model(architecture, vocab_size=len(tokenizer_of(INST)), **dropout)
    trained_adapter = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, lora_dropout=0.3)
    options = sampling | {"beta": 0.1, "num_iterations": iterations, "epsilon": 1e-3, "seed": seed}
    trainer = grpo(folder, ["One", "And two"], model=model, peft_config=trained_adapter if adapter else None, **options)
    trainer.train()
    first = trainer.state.log_history[0]
    assert first["kl"] < 1e-9
    assert first["clip_ratio/region_mean"] == 0
    assert first["sampling/sampling_logp_difference/max"] < 1e-3
    assert first["grad_norm"] > 0


def test_the_kl_starts_at_exactly_zero_in_bf16_and_then_grows(folder):
    trainer = grpo(
        folder, ["One", "And two"], beta=0.1, bf16=True, max_steps=2, learning_rate=1e-2, max_completion_length=2
    )
    trainer.train()
    first, second = (entry["kl"] for entry in trainer.state.log_history[:2])
    assert first == 0 < second


@pytest.mark.parametrize("bf16", [False, True])
def test_dpo_from_a_trained_adapter_starts_at_ln_2(folder, bf16):
    model = get_peft_model(tiny_model(vocab_size=50257), LoraConfig(r=2, init_lora_weights=False, lora_dropout=0.3))
    rows = [{"prompt": "2+2=", "chosen": "4", "rejected": "5 or so"}]
    config = DPOConfig(folder, max_steps=2, learning_rate=1e-2, **QUIET | {"bf16": bf16})
    trainer = DPOTrainer(model, args=config, train_dataset=rows, processing_class=tokenizer_of(GPT2))
    trainer.train()
    first, second = trainer.state.log_history[:2]
    assert (first["loss"], first["rewards/margins"]) == (pytest.approx(math.log(2)), 0)
    assert second["rewards/margins"] > 0


def test_a_reference_that_cannot_serve_is_refused(folder):
    model, rows = tiny_model(vocab_size=50257), [{"prompt": "2+2=", "chosen": "4", "rejected": "5"}]
    for reference, message in [(model, "the one being trained"), (tiny_model(), "64 tokens and the trained one 50257")]:
        with pytest.raises(InputError, match=message):
            DPOTrainer(model, reference, DPOConfig(folder), train_dataset=rows, processing_class=tokenizer_of(GPT2))


def test_a_reference_with_code_of_its_own_needs_consent(folder, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    reference = tmp_path / "reference"
    tiny_model(vocab_size=50257).save_pretrained(reference)
    (reference / "own.py").write_text(
        "import transformers\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (reference / "config.json").write_text(json.dumps(json.loads((reference / "config.json").read_text()) | own))

    def build(**options):
        rows, config = [{"prompt": "2+2=", "chosen": "4", "rejected": "5"}], DPOConfig(folder, **QUIET, **options)
        model = tiny_model(vocab_size=50257)
        return DPOTrainer(model, str(reference), config, train_dataset=rows, processing_class=tokenizer_of(GPT2))

    with pytest.raises(InputError, match="trust_remote_code"):
        build()
    assert build(trust_remote_code=True, max_steps=1).train().training_loss == pytest.approx(math.log(2))
    assert caplog.text.count("trust_remote_code is on") == 1


def test_a_chat_batched_with_a_shorter_one_trains_every_stop_though_pad_is_eos(folder):
    chat = [
        {"role": r, "content": c} for r, c in zip(["user", "assistant"] * 2, ["2+2?", "4", "3+3?", "6"], strict=True)
    ]
    tokenizer, rows = tokenizer_of(INST), [{"messages": chat}, {"messages": chat[:2]}]
    model = tiny_model(vocab_size=len(tokenizer))
    config = SFTConfig(folder, max_steps=1, assistant_only_loss=True, layout="rows", learning_rate=0, **QUIET)
    trainer = SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer)
    seen = train(trainer)
    assert sorted(tokenizer.decode(s.targets) for s in seen) == ["4<|im_end|>", "4<|im_end|>6<|im_end|>"]
    alone = -torch.cat([plain_logprobs(model, sequence) for sequence in seen]).mean().item()
    assert trainer.state.log_history[0]["loss"] == pytest.approx(alone, rel=1e-5)


def test_an_interrupted_step_leaves_nothing_for_the_next_run(folder):
    class InterruptOnce(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            trainer.remove_callback(self)
            raise KeyboardInterrupt

    config, rows = SFTConfig(folder, max_steps=1, learning_rate=0, **QUIET), [{"text": "One two"}]
    trainer = SFTTrainer(tiny_model(vocab_size=50257), config, train_dataset=rows, processing_class=tokenizer_of(GPT2))
    trainer.train()
    expected = trainer.state.log_history[0]["grad_norm"]
    trainer.add_callback(InterruptOnce)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.train()
    assert trainer.state.log_history[0]["grad_norm"] == expected


def test_every_completion_cut_off_and_masked_changes_nothing(folder, caplog):
    trainer = grpo(folder, ["One", "And two"], mask_truncated_completions=True, beta=0.1)
    before = flat_weights(trainer.model)
    trainer.train()
    entry = trainer.state.log_history[0]
    assert (entry["completions/clipped_ratio"], entry["loss"], entry["grad_norm"]) == (1, 0, 0)
    assert all(map(math.isfinite, entry.values()))
    assert torch.equal(flat_weights(trainer.model), before)
    assert "Nothing is being learned" in caplog.text


def test_flat_groups_are_counted_and_warned_about_only_if_all_are(folder, caplog):
    def flat_for_one(prompts, completion_ids, **_):
        return [0.35 if prompt == "One" else ids[0] for prompt, ids in zip(prompts, completion_ids, strict=True)]

    trainer = grpo(folder, ["One", "And two"], flat_for_one)
    advantages = [float(s.columns["advantages"]) for s in train(trainer) if len(s.tokens) == 7]
    assert (advantages, trainer.state.log_history[0]["frac_reward_zero_std"]) == ([0.0] * 4, 0.5)
    assert "Nothing is being learned" not in caplog.text
    grpo(folder, ["One"], flat_for_one).train()
    assert "Nothing is being learned" in caplog.text


def test_a_reused_batch_keeps_the_logprobs_that_it_was_sampled_with(folder):
    trainer = grpo(folder, ["One", "And two"], num_iterations=2, max_steps=2, learning_rate=1e-2)
    seen = train(trainer)
    for first, again, now in zip(seen[:8], seen[8:], trainer.learner.forward(seen[:8], Head()), strict=True):
        np.testing.assert_allclose(again.columns["old_logprobs"], first.columns["sampler_logprobs"], atol=1e-4)
        assert not np.allclose(now.logprobs, again.columns["old_logprobs"], atol=1e-3)


def test_a_generation_batch_feeds_several_steps_with_one_divisor(folder):
    trainer = grpo(folder, list("abcd"), per_device_train_batch_size=4, steps_per_generation=4, max_steps=4)
    seen = train(trainer)
    assert len({sequence.tokens[0] for sequence in seen}) == 4
    assert [float(sequence.columns["weights"]) for sequence in seen] == pytest.approx([1 / (4 * 6)] * 16)
    assert ["reward" in entry for entry in trainer.state.log_history[:4]] == [True, False, False, False]
