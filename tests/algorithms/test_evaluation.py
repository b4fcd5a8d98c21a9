"""Every method evaluates: every row, to one loss, and without a trace in training."""

import math
import random
import tracemalloc
from statistics import fmean, stdev

import numpy as np
import pytest
import torch
from algorithms.test_every_method import ANSWERED, CASES, PAIRED, TAUGHT, reward
from plain import flat_weights
from tiny import save_lettered

import burnish
from burnish import InputError
from burnish.trainers import method

STATEFUL = {
    "advantage_estimator": "gae",
    "beta": 0.1,
    "use_kl_in_reward": True,
    "kl_ctrl_type": "adaptive",
    "kl_horizon": 10,
    "use_adaptive_entropy": True,
    "entropy_target": 10.0,
}
OFFLINE = ["sft", "sft, dft", "dpo", "dpo, aot", "orpo", "cpo", "kto", "kto, apo", "reward", "gkd"]
STEP_MEANS = {("kto", "eval_kl"), ("grpo", "eval_advantages/std")}
TIMINGS = ("runtime", "per_second")


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    root = tmp_path_factory.mktemp("evaluation")
    model, other = save_lettered(root / "model"), save_lettered(root / "other", seed=1)

    def make(case, given=None, **more):
        name, rows, options, arguments = CASES[case]
        quiet = {"use_cpu": True, "bf16": False, "save_strategy": "no", "disable_tqdm": True}
        steps = {"learning_rate": 0.01, "max_steps": 2, "per_device_train_batch_size": 4}
        arguments = {"teacher_model": other} if arguments is TAUGHT else arguments
        arguments = arguments | ({"ref_model": other} if name in ("DPO", "KTO") else {})
        args = getattr(burnish, f"{name}Config")(str(tmp_path_factory.mktemp("out")), **quiet | steps | options | more)
        arguments |= {"model": model, "args": args, "train_dataset": rows, "eval_dataset": rows[1:]}
        return getattr(burnish, f"{name}Trainer")(**arguments | (given or {}))

    return make


def timeless(metrics):
    return {name: value for name, value in metrics.items() if not name.endswith(TIMINGS)}


def evaluations(trainer):
    return [timeless(entry) for entry in trainer.state.log_history if "eval_loss" in entry]


def noisy_reward(completion_ids, **_):
    noise = random.random() + np.random.rand() + float(torch.rand(()))
    return [value * (1 + noise) for value in reward(completion_ids)]


@pytest.mark.parametrize(
    ("case", "given", "options"),
    [
        *((case, {}, {}) for case in CASES if "," not in case),
        ("sft", {}, {"model_init_kwargs": {"attention_dropout": 0.5}}),
        ("grpo, clip_cov", {"reward_funcs": noisy_reward}, {"num_iterations": 2, "num_generations_eval": 1}),
        ("grpo, clip_cov", {}, STATEFUL),
        ("grpo", {}, {"dynamic_sampling_type": "filter"}),
    ],
)
def test_evaluating_leaves_no_trace_in_training(build, case, given, options):
    weights = []
    for schedule in ({}, {"eval_strategy": "steps", "eval_steps": 1}):
        trainer = build(case, given, **options, **schedule)
        trainer.train()
        weights.append(torch.cat([flat_weights(learner.model) for learner in trainer._models.trained.values()]))
    assert torch.equal(*weights)
    assert [entry["step"] for entry in evaluations(trainer)] == [1, 2]
    assert all(math.isfinite(value) for entry in evaluations(trainer) for value in entry.values())
    assert timeless(trainer.evaluate()).items() <= evaluations(trainer)[-2].items()


@pytest.mark.parametrize("case", [*OFFLINE, "grpo", "online_dpo", "distillation", "sdft", "ssd"])
def test_batches_of_1_3_and_8_give_one_loss(build, case, monkeypatch):
    trainer = build(case)
    trainer.train()
    expected = timeless(trainer.evaluate())
    assert abs(expected["eval_loss"]) > 1e-4
    for size in (1, 3, 8):
        trainer.args.per_device_eval_batch_size = size
        monkeypatch.setattr(method, "_EVALUATED_AT_ONCE", 4 * size)
        found = timeless(trainer.evaluate())
        same = [name for name in expected if (case, name) not in STEP_MEANS]
        assert {n: found[n] for n in same} == pytest.approx({n: expected[n] for n in same}, rel=1e-4, abs=1e-5)


def test_the_loss_is_the_mean_over_all_targets(build):
    trainer = build("sft")
    sequences = [trainer._splits.train.examples[row][0] for row in range(1, len(ANSWERED))]
    logits = [trainer.model(torch.tensor(s.tokens)[None]).logits[0, s.at] for s in sequences]
    targets = torch.tensor(np.concatenate([s.targets for s in sequences]))
    expected = torch.nn.functional.cross_entropy(torch.cat(logits), targets).item()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("case", "size"), [("grpo", 3), ("gfpo", 3), ("ppo", 3), ("sdpo", 3), ("online_dpo", 2), ("rloo", 1)]
)
def test_every_prompt_is_scored_and_the_statistics_are_of_all_of_them(build, case, size, monkeypatch):
    monkeypatch.setattr(method, "_EVALUATED_AT_ONCE", 8)
    calls = []

    def counted(prompts, completion_ids, **_):
        calls.append(list(zip(prompts, completion_ids, reward(completion_ids), strict=True)))
        return reward(completion_ids)

    trainer = build(case, {"reward_funcs": counted}, num_generations_eval=size)
    metrics = trainer.evaluate()
    prompts, ids, rewards = zip(*(sample for call in calls for sample in call), strict=True)
    assert list(prompts) == [row["prompt"] for row in trainer.eval_dataset for _ in range(size)]
    assert len(calls) > 1
    names = (
        ("self_distillation/reward_mean", "self_distillation/reward_std")
        if case == "sdpo"
        else ("reward", "reward_std")
    )
    assert [metrics[f"eval_{name}"] for name in names] == pytest.approx([fmean(rewards), stdev(rewards)])
    assert metrics["eval_completions/min_length"] == min(map(len, ids))


def test_memory_does_not_grow_with_the_rows(build, monkeypatch):
    monkeypatch.setattr(method, "_EVALUATED_AT_ONCE", 48)
    trainer, peaks = build("sft", {"eval_dataset": {"few": ANSWERED * 4, "many": ANSWERED * 40}}), []
    trainer.evaluate()
    for name in trainer.eval_dataset:
        tracemalloc.start()
        trainer.evaluate(name)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 2 * peaks[0]


@pytest.mark.parametrize("case", ["dpo", "kto"])
def test_a_precomputed_reference_covers_the_evaluation_rows(build, case):
    found = []
    for precompute in (False, True):
        trainer = build(case, precompute_ref_log_probs=precompute, optim="sgd")
        other = trainer.evaluate(CASES[case][1][:4])["eval_loss"]
        trainer.train()
        found.append([other, trainer.evaluate()["eval_loss"]])
    assert found[1] == pytest.approx(found[0], rel=1e-4)
    assert "reference" not in trainer.learner.attached
    with pytest.raises(InputError, match="has freed the reference"):
        trainer.evaluate(CASES[case][1][:4])


@pytest.mark.parametrize("options", [{}, {"precompute_ref_log_probs": True}])
def test_a_bad_row_stops_a_run_before_its_first_step_only_if_it_would_be_evaluated(build, options):
    given = {"eval_dataset": {"good": PAIRED, "bad": [PAIRED[0], PAIRED[1] | {"chosen": None}]}}
    trainer = build("dpo", given, eval_strategy="epoch", **options)
    with pytest.raises(InputError, match=r"eval_dataset\['bad'\]: In row 1"):
        trainer.train()
    assert trainer.state.global_step == 0
    assert build("dpo", given, **options).train().global_step == 2


@pytest.mark.parametrize("case", ["sft", "kto", "ppo", "distillation"])
def test_a_trainer_without_training_rows_evaluates(build, case):
    trainer = build(case, {"train_dataset": None})
    assert timeless(trainer.evaluate()) == timeless(build(case).evaluate())
    with pytest.raises(InputError, match="train_dataset is missing"):
        trainer.train()
