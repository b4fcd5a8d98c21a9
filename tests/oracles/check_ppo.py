"""PPO against TRL 1.12.0, the last release that has it: the same options, and from the same samples the same update."""

import dataclasses
import inspect

import numpy as np
import pytest
import torch
import transformers
from datasets import Dataset
from old_trl import in_old_trl
from plain import distance, flat_weights
from tiny import letter_tokenizer, tiny_model

import burnish

PROMPTS = [[10 + row, 30, 50 - row] for row in range(8)]
COMMON = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "num_sample_generations": 0}
COMMON |= {"optim": "sgd", "learning_rate": 0.05, "lr_scheduler_type": "constant", "max_grad_norm": 0.0}
COMMON |= {"per_device_train_batch_size": 8, "total_episodes": 8, "response_length": 5, "gradient_checkpointing": False}
CASES = [{}, {"kl_estimator": "k3", "kl_coef": 0.3, "whiten_rewards": True, "gamma": 0.9, "lam": 0.8, "vf_coef": 0.5}]
SIZE = len(letter_tokenizer())


def models():
    """The policy, a reference unlike it, a reward model and a critic."""
    policy, reference = tiny_model(vocab_size=SIZE), tiny_model(vocab_size=SIZE, seed=1)
    config = tiny_model(vocab_size=SIZE, num_labels=1).config
    return policy, reference, *(transformers.AutoModelForSequenceClassification.from_config(config) for _ in range(2))


def surface(config_class, trainer_class):
    defaults = {field.name: field.default for field in dataclasses.fields(config_class)}
    inherited = {field.name for field in dataclasses.fields(transformers.TrainingArguments)} - {"learning_rate"}
    own = {name: value for name, value in defaults.items() if name not in inherited}
    return own, list(inspect.signature(trainer_class).parameters)


def trls_runs(folder):
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    tokenizer, runs = letter_tokenizer(), []
    tokenizer.add_special_tokens({"pad_token": "<pad>"})  # beyond the model's tokens, so that it is never sampled
    for options in CASES:
        (policy, reference, judge, critic), seen = models(), []
        judge.model.embed_tokens.register_forward_hook(lambda _, ids, __, seen=seen: seen.extend(ids[0].tolist()))
        rows = Dataset.from_dict({"input_ids": PROMPTS})
        args = PPOConfig(folder, **COMMON | options)
        PPOTrainer(args, tokenizer, policy, reference, judge, rows, critic, eval_dataset=rows).train()
        runs.append((seen, flat_weights(policy), flat_weights(critic)))
    return surface(PPOConfig, PPOTrainer), runs


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    return in_old_trl("1.12.0", trls_runs, str(tmp_path_factory.mktemp("ppo")))


def test_fields_defaults_and_arguments_are_trls(theirs):
    (fields, arguments), (own_fields, own_arguments) = theirs[0], surface(burnish.PPOConfig, burnish.PPOTrainer)
    assert {name: own_fields[name] for name in fields} == fields
    assert own_arguments[: len(arguments)] == arguments


@pytest.mark.parametrize("case", range(len(CASES)))
def test_four_epochs_make_the_same_update(case, theirs, tmp_path, monkeypatch):
    (seen, *expected), (policy, reference, judge, critic) = theirs[1][case], models()
    sampled = {tuple(ids[:3]): ids[3:] for ids in seen}

    def replay(sampler, prompts, params, n):
        return [[burnish.Completion(np.array(sampled[tuple(p.tokens)]), np.zeros(5), "length", 0)] for p in prompts]

    def reward(input_ids, completion_ids, **_):
        return [judge(torch.tensor([p + c])).logits.item() for p, c in zip(input_ids, completion_ids, strict=True)]

    monkeypatch.setattr(burnish.Sampler, "generate", replay)
    before = [flat_weights(policy), flat_weights(critic)]
    args, rows = burnish.PPOConfig(str(tmp_path), **COMMON | CASES[case]), [{"input_ids": ids} for ids in PROMPTS]
    burnish.PPOTrainer(args, letter_tokenizer(), policy, reference, None, rows, critic, reward_funcs=reward).train()
    for model, start, end in zip((policy, critic), before, expected, strict=True):
        assert distance(flat_weights(model) - start, end - start) < 1e-3
