"""Runs of the methods that sample, and what must be the same in them on any number of ranks."""

import json
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from agents import add, agent_tokenizer, build, call, model_for, scripted, user
from plain import distance
from ranks import on_ranks

import burnish

LAYOUTS = {"replicated": {}, "fsdp": {"fsdp": True}, "tensor": {"tensor_parallel_size": 2}}
ROWS = [{"prompt": user(text), "privileged_context": "Hint"} for text in ("Go", "Go on", "Stop it", "No", "Why so")]
_scored = []  # by this process, in its present run


def varied(completion_ids, prompts, log_metric, log_extra):
    assert completion_ids
    _scored.extend(completion_ids)
    log_metric("asked", sum(len(prompt[0]["content"]) for prompt in prompts) / len(prompts))
    log_extra("first", [ids[0] for ids in completion_ids])
    return [sum(token * 0.7**place for place, token in enumerate(ids, 1)) % 2 for ids in completion_ids]


class Game:
    def reset(self, seed):
        self.seed = seed
        return f" {seed % 1000}"

    @burnish.responder
    def answer(self, messages):
        return "Again" if len(messages) < 4 else None

    def get_reward(self):
        return self.seed % 7


def chatty(tokenizer):
    """A model whose turns soon stop."""
    model = model_for(tokenizer)
    model.model.embed_tokens.weight.data[:, 0] = 0.1
    model.lm_head.weight.data[tokenizer.eos_token_id, 0] = 1.0
    return model


def echo(prompts, trainer):
    assert prompts
    asked = [trainer.chat.prompt(prompt).tokens for prompt in prompts]
    written = [[40 + index % 2, len(ids)] for index, ids in enumerate(asked)]
    return {"prompt_ids": asked, "completion_ids": written, "logprobs": None}


def run(folder, layout, method="GRPO", *, prompts=3, options=None, turns=(), make=model_for, **arguments):
    """Two steps of `prompts` prompts each, however many ranks share them."""
    tokenizer, grouped = agent_tokenizer(), method in ("GRPO", "SDFT")
    options = {"max_steps": 2, "max_new_tokens" if method == "GKD" else "max_completion_length": 6} | (options or {})
    # The batch is counted for each share of the data, of which two ranks have two unless they split the layers.
    shares = 1 if layout is None or "tensor_parallel_size" in layout else 2
    options |= {"per_device_train_batch_size": (2 * prompts if grouped else 2) // shares}
    if method == "GRPO":
        arguments.setdefault("reward_funcs", varied)
        options |= {"log_completions": True}
    arguments.setdefault("train_dataset", ROWS)
    trainer = build(folder, method, options | (layout or {}), tokenizer=tokenizer, model=make(tokenizer), **arguments)
    with scripted(trainer.chat, *turns) if turns else nullcontext():
        return outcome(trainer)


def outcome(trainer):
    def weights():
        return torch.cat([tensor.flatten() for _, tensor in trainer.learner.policy.export()])

    before = weights()
    _scored.clear()
    trainer.train()
    update, journal = weights() - before, Path(trainer.args.output_dir, "completions.jsonl")
    timed = ("time", "second", "computed", "saved_by", "flos")
    logs = [{k: v for k, v in log.items() if not any(word in k for word in timed)} for log in trainer.state.log_history]
    return SimpleNamespace(
        update=update,
        logs=logs,
        scored=sorted(_scored),
        tokens=[sequence.tokens.tolist() for sequence in getattr(trainer, "trained", ())],
        samplers=trainer._method.rollouts.state_dict()["samplers"],
        journal=list(map(json.loads, journal.read_text().splitlines())) if journal.exists() else [],
    )


CASES = {
    "single turns": partial(run, options={"eval_strategy": "steps", "eval_steps": 1}, eval_dataset=ROWS[:3]),
    "one prompt": partial(run, prompts=1),
    "environment": partial(run, environment_factory=Game, make=chatty, options={"max_completion_length": 90}),
    "tools": partial(
        run,
        prompts=1,
        tools=[add],
        turns=(call("add", a=2, b=3), "Five"),
        options={"max_completion_length": 99, "entropy_coef": 0.1},  # or equal episodes would give no gradient
        reward_funcs=lambda prompts: [index % 2 for index in range(len(prompts))],
    ),
    "rollout_func": partial(run, rollout_func=echo),
    "rollout_func for one prompt": partial(run, prompts=1, rollout_func=echo),
}


def check_on_two_ranks(folder, layout, cases):
    """Each case gives on both ranks what it gives in one process, which is returned."""
    expected = {name: case(folder / "one" / name, None) for name, case in cases.items()}
    ranks = on_ranks(2, lambda: {name: case(folder / "two" / name, layout) for name, case in cases.items()})
    for name, alone in expected.items():
        first, second = (found[name] for found in ranks)
        assert sorted(first.scored + second.scored) == alone.scored, name
        for shared in (first, second):
            assert (shared.tokens, shared.samplers) == (alone.tokens, alone.samplers), name
            assert distance(shared.update, alone.update) < 1e-4, name
            for log, plain in zip(shared.logs, alone.logs, strict=True):
                assert log == pytest.approx(plain, rel=1e-3, abs=1e-4), name
            for line, plain in zip(shared.journal, alone.journal, strict=True):
                assert line == plain | {"rewards": pytest.approx(plain["rewards"], abs=1e-5)}, name
    return expected
