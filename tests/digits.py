"""Runs of the policy-gradient trainers in a language of ten digits and a stop, and the same runs replayed into TRL.

So small a vocabulary makes completions stop by themselves, and makes probabilities large enough to move.
"""

import contextlib
import itertools
from collections import defaultdict
from types import SimpleNamespace
from unittest import mock

import pytest
import tokenizers
import torch
import transformers
from datasets import Dataset
from plain import distance, flat_weights, sampler_of
from tiny import tiny_model

PROMPTS = ["1", "23", "456", "7", "89", "012"]
OPTIONS = {
    "optim": "sgd",
    "learning_rate": 0.03,
    "max_grad_norm": 0.0,
    "bf16": False,
    "use_cpu": True,
    "gradient_checkpointing": False,
    "report_to": "none",
    "save_strategy": "no",
    "disable_tqdm": True,
    "logging_steps": 1,
    "per_device_train_batch_size": 8,
    "num_generations": 4,
    "max_completion_length": 7,
    "max_steps": 4,
}


def varied(completion_ids, **_):
    return [sum(token * 0.7**place for place, token in enumerate(ids, 1)) % 2 for ids in completion_ids]


def sometimes(completion_ids, **_):
    return [ids[0] % 3 or None for ids in completion_ids]


def save_digits(folder):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({t: i for i, t in enumerate(["</s>", *"0123456789"])}, []))
    backend.decoder = tokenizers.decoders.Fuse()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(folder)
    tiny_model(vocab_size=11, eos_token_id=0, initializer_range=0.1).save_pretrained(folder)
    return str(folder)


def build(library, method, folder, options, rewards=varied, prompts=PROMPTS, **arguments):
    return getattr(library, f"{method}Trainer")(
        model=folder,
        reward_funcs=rewards,
        args=getattr(library, f"{method}Config")(f"{folder}/out", **OPTIONS | options),
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        **arguments,
    )


def train(trainer):
    """The update that training makes, and its logs."""
    before = flat_weights(trainer.model)
    trainer.train()
    return flat_weights(trainer.model) - before, trainer.state.log_history[:-1]


def watch(trainer):
    """Train one of our trainers, keeping what it sampled for each prompt and the sequences of each step."""
    run = SimpleNamespace(sampled=defaultdict(list), steps=[])
    sampler, forward_backward = sampler_of(trainer), trainer.learner.forward_backward
    generate = sampler.generate

    def sample(prompts, params, n):
        groups = generate(prompts, params, n)
        for prompt, group in zip(prompts, groups, strict=True):
            run.sampled[tuple(prompt.tokens.tolist())] += [completion.tokens.tolist() for completion in group]
        return groups

    def learn(units, loss):
        run.steps.append([sequence for unit in units for sequence in unit])
        return forward_backward(units, loss)

    sampler.generate, trainer.learner.forward_backward = sample, learn
    run.update, run.logs = train(trainer)
    return run


@contextlib.contextmanager
def replaying(sampled):
    """transformers' `generate` draws these completions. The scores that it reports remain its own."""
    generate = transformers.GenerationMixin.generate

    def replay(model, **inputs):
        prompts = [tuple(filter(None, row)) for row in inputs["input_ids"].tolist()]  # 0 pads
        columns = itertools.zip_longest(*(sampled[prompt].pop(0) for prompt in prompts), fillvalue=0)
        with mock.patch("torch.multinomial", lambda *_, **__: torch.tensor(next(columns))[:, None]):
            return generate(model, **inputs)

    with mock.patch.object(transformers.GenerationMixin, "generate", replay):
        yield
    assert not any(sampled.values())


def assert_same(ours, update, logs, unlike=()):
    """The same update, and every number that TRL logs but for its timings and those that start as in `unlike`."""
    assert distance(ours.update, update) < 1e-4, distance(ours.update, update)
    ignored = ("step_time", *unlike)
    for found, expected in zip(ours.logs, logs, strict=True):
        pairs = {name: (found.get(name), value) for name, value in expected.items() if not name.startswith(ignored)}
        wrong = {name: (a, b) for name, (a, b) in pairs.items() if a != pytest.approx(b, rel=1e-3, abs=1e-5)}
        assert not wrong, (found["step"], wrong)
