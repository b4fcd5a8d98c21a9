import copy
import json
from pathlib import Path
from statistics import fmean

import pytest
import torch
import transformers
from peft import AutoPeftModelForSequenceClassification, LoraConfig
from plain import flat_weights
from tiny import letter_tokenizer, save_lettered, tiny_model

from burnish import InputError, PPOConfig, PPOTrainer, Sequence
from burnish.cli import main

ROWS = [{"prompt": text} for text in ("a", "bc", "def", "gh", "i", "jk", "lmn", "op")]
QUIET = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1, "bf16": False}


def low_ids(completion_ids, **_):
    return [fmean(token < 50 for token in ids) for ids in completion_ids]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_lettered(tmp_path_factory.mktemp("model"))


@pytest.fixture
def build(folder, tmp_path):
    def build(options=None, **arguments):
        args = PPOConfig(str(tmp_path / "out"), **QUIET | {"max_steps": 2, "response_length": 4} | (options or {}))
        return PPOTrainer(args, **{"model": folder, "train_dataset": ROWS, "reward_funcs": low_ids} | arguments)

    return build


def classifier(folder, **options):
    torch.manual_seed(1)
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1, **options)


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def test_the_reward_rises_and_the_critic_learns_to_predict_it(build):
    options = {"learning_rate": 5e-3, "num_generations": 4, "per_device_train_batch_size": 32, "num_ppo_epochs": 2}
    trainer = build(options | {"max_steps": 40, "kl_coef": 0.01})
    trainer.train()
    rewards, errors = logged(trainer, "reward"), logged(trainer, "critic_loss")[::2]  # before any fit to that batch
    assert fmean(rewards[:2]) < 0.65 and fmean(rewards[-3:]) > 0.85
    assert fmean(errors[-3:]) < errors[0] / 5
    assert logged(trainer, "values_mean")[0] == 0
    assert logged(trainer, "values_mean")[-1] == pytest.approx(rewards[-1], abs=0.15)


def test_a_generation_batch_feeds_its_epochs_and_mini_batches(build):
    sizes = []

    def counting(completion_ids, **_):
        sizes.append(len(completion_ids))
        return low_ids(completion_ids)

    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "num_mini_batches": 2}
    trainer = build(options | {"num_ppo_epochs": 3, "total_episodes": 11, "max_steps": -1}, reward_funcs=counting)
    assert trainer.train().global_step == 12
    assert sizes == [6, 6]


def test_token_ids_are_sampled_from_as_they_are(build):
    seen, tokenizer = {}, letter_tokenizer()

    def spy(prompts, level, **_):
        seen.update(zip(level, prompts, strict=True))
        return level

    rows = [{"input_ids": tokenizer(row["prompt"]).input_ids, "level": index} for index, row in enumerate(ROWS)]
    trainer = build(train_dataset=rows, reward_funcs=spy)
    trainer.train()
    assert [prompt.tokens.tolist() for prompt in trainer._splits.train.prompts] == [row["input_ids"] for row in rows]
    assert seen == {index: row["prompt"] for index, row in enumerate(ROWS)}


@pytest.mark.parametrize(("architecture", "bf16"), [("gpt2", False), ("qwen3_moe", False), ("gemma2", True)])
def test_a_loaded_model_lends_its_layers_to_the_critic(architecture, bf16, build):
    tokenizer = letter_tokenizer()
    model = tiny_model(architecture, vocab_size=len(tokenizer))
    trainer = build({"bf16": bf16}, model=model, processing_class=tokenizer)
    assert torch.equal(flat_weights(trainer.value_model.base_model), flat_weights(model.base_model))
    trainer.train()
    assert trainer.value_model.score.weight.any() and model.config.num_labels != 1


def test_a_further_stop_token_ends_completions(build):
    sampled = []

    def spy(completion_ids, **_):
        sampled.extend(completion_ids)
        return low_ids(completion_ids)

    build({"response_length": 12}, reward_funcs=spy).train()
    stop, sampled[:] = sampled[0][0], []
    build({"response_length": 12, "stop_token_id": stop}, reward_funcs=spy).train()
    assert sampled[0] == [stop] and not any(stop in ids[:-1] for ids in sampled)


def test_trls_positional_call_trains_the_given_critic_and_not_the_reward_model(folder, tmp_path):
    model, judge, critic = transformers.AutoModelForCausalLM.from_pretrained(folder), *map(classifier, [folder] * 2)
    before = [flat_weights(each) for each in (model, judge, critic)]
    args = PPOConfig(str(tmp_path), **QUIET, max_steps=2, response_length=4, sft_model_path=folder)
    PPOTrainer(args, letter_tokenizer(), model, copy.deepcopy(model), judge, ROWS, critic).train()
    moved = [not torch.equal(flat_weights(each), old) for each, old in zip((model, judge, critic), before, strict=True)]
    assert moved == [True, False, True]


@pytest.mark.parametrize("adapter", [False, True])
def test_the_critic_is_saved_beside_the_model(adapter, build, tmp_path):
    options = {"learning_rate": 1e-2, "critic_learning_rate": 3e-2, "save_strategy": "steps", "save_steps": 2}
    trainer = build(options | {"max_steps": 2}, peft_config=LoraConfig(r=2) if adapter else None)
    trainer.train()
    group = trainer._models.critic.optimizer.param_groups[0]
    assert (group["initial_lr"], group["lr"]) == (3e-2, 0)
    auto = AutoPeftModelForSequenceClassification if adapter else transformers.AutoModelForSequenceClassification
    loaded = auto.from_pretrained(tmp_path / "out" / "checkpoint-2" / "critic", num_labels=1)
    [scores] = trainer._models.critic.forward([Sequence.from_completion([10, 11, 12], [13])])
    values = scores.values.numpy()
    assert values[0] != 0
    assert loaded(torch.tensor([[10, 11, 12]])).logits.item() == pytest.approx(values[0], rel=1e-4)
    again = build({"critic_model_name_or_path": str(tmp_path / "out" / "checkpoint-2" / "critic")})
    [scores] = again._models.critic.forward([Sequence.from_completion([10, 11, 12], [13])])
    assert scores.values.numpy() == pytest.approx(values, rel=1e-4)


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"num_mini_batches": 3}, "must divide the 8 completions"),
        ({"num_iterations": 2}, "num_ppo_epochs"),
        ({"total_episodes": 80, "max_steps": 3}, "makes 40 steps"),
        ({"response_length": 9, "max_completion_length": 8}, "only one"),
        ({"stop_token": "eos", "stop_token_id": 3}, "only one"),
        ({"mini_batch_size": 4}, "num_mini_batches"),
        ({"ref_adapter_name": "old"}, "ref_model"),
        ({"kl_estimator": "k4"}, "'k3'"),
    ],
    ids=str,
)
def test_options_are_refused_with_a_remedy(options, remedy):
    with pytest.raises(InputError, match=remedy):
        PPOConfig(**options)


def test_models_and_rows_are_refused_with_a_remedy(build, folder):
    judge, shared = classifier(folder), classifier(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    shared.model = model.model
    for options, arguments, remedy in [
        ({}, {"model": None}, "model is missing"),
        ({}, {"reward_funcs": None}, "reward_funcs is missing"),
        ({"sft_model_path": "another"}, {}, "Give only one"),
        ({"kl_coef": 0.0}, {"ref_model": folder}, "raise kl_coef"),
        ({"stop_token_id": 500}, {}, "not among"),
        ({}, {"reward_model": judge, "value_model": judge}, "Give it a copy"),
        ({}, {"model": model, "value_model": shared}, "shares weights"),
        ({}, {"value_model": tiny_model(vocab_size=200)}, "the model's tokenizer"),
        ({}, {"train_dataset": [{"input_ids": [5]}, {"input_ids": []}]}, "empty"),
        ({}, {"train_dataset": [{"text": "a"}]}, "burnish sft"),
    ]:
        with pytest.raises(InputError, match=remedy):
            build(options, **arguments).train()


def test_the_command_needs_only_a_model_rows_and_a_reward(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    Path("short.py").write_text("def short(completions, **_):\n    return [-len(text) for text in completions]\n")
    words = "--dataset_name rows.jsonl --reward_funcs short.py:short --output_dir out --max_steps 2 --response_length 4"
    assert not main(["ppo", "--model_name_or_path", folder, *words.split()])
    assert Path("out/model.safetensors").exists() and Path("out/critic/model.safetensors").exists()
