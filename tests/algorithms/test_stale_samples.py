"""Methods without a ratio of their own under max_staleness, and that every kind of loss learns from stale samples."""

import itertools
from statistics import fmean

import digits
import numpy as np
import pytest
import torch
from corrected import last_step, logprobs_of
from plain import distance, take_gradient
from resuming import Runs
from tiny import tiny_model

import burnish
from burnish import InputError, Learner, Sequence
from burnish.algorithms.old_logprobs import StaleCorrection

STALE = {"max_steps": 2, "logging_steps": 1, "save_steps": 0, "per_device_train_batch_size": 8, "max_staleness": 1}
SEVEN = 8  # its id


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("stale"))


@pytest.mark.parametrize("scope", ["context", "prefix", "unit"])
def test_over_all_stale_samples_the_weights_give_the_present_distribution(scope):
    """Every completion of three binary tokens, or every pair of them, weighed by its chance under the old weights."""
    old, new = (tiny_model(vocab_size=2, seed=seed, initializer_range=0.03) for seed in (0, 1))
    every = [Sequence.from_completion([0], tokens) for tokens in itertools.product((0, 1), repeat=3)]
    then, now = (np.stack([logprobs_of(model, s, 0.7).detach().numpy() for s in every]) for model in (old, new))
    stale = [s.with_columns(weights=1, sampler_logprobs=logprobs) for s, logprobs in zip(every, then, strict=True)]
    units = list(itertools.product(stale, repeat=2 if scope == "unit" else 1))
    units, metrics = StaleCorrection(Learner(new, bf16=False), 0.7)(units, scope)
    weights = np.array([unit[-1].columns["weights"] for unit in units])
    chance_then, chance_now = np.exp(then.sum(1)), np.exp(now.sum(1))
    assert metrics["sampling/frac_modified_importance_sampling_ratio"] == 0 and abs(weights - 1).max() > 0.1
    if scope == "unit":
        found = np.outer(chance_then, chance_then).ravel() * weights
        np.testing.assert_allclose(found, np.outer(chance_now, chance_now).ravel(), rtol=1e-4)
        return
    for place in range(3):
        beginnings = 2 ** (place + (scope == "prefix"))  # that the term at this place can depend on
        found, expected = (x.reshape(beginnings, -1).sum(1) for x in (chance_then * weights[:, place], chance_now))
        np.testing.assert_allclose(found, expected, rtol=1e-4)


def log_ratios(step, sequence, temperature):
    return logprobs_of(step.model, sequence, temperature).detach() - torch.tensor(sequence.columns["sampler_logprobs"])


def bounded(log_ratio):
    return log_ratio.exp().clamp(0.2, 5)


def distributions(model, sequence, temperature=1.0):
    return (model(torch.tensor(sequence.tokens)[None]).logits[0, sequence.at] / temperature).log_softmax(-1)


def assert_gradient(step, loss_with):
    """`loss_with(weight)` has the step's gradient when `weight` is the bounded ratio, and not when it is 1."""
    loss_with(bounded).backward()
    assert distance(step.gradient, take_gradient(step.model)) < 1e-4
    loss_with(torch.ones_like).backward()
    assert distance(step.gradient, take_gradient(step.model)) > 1e-2


def test_online_dpo_weighs_a_pair_by_the_product_of_both_sides(runs):
    trainer = runs("online_dpo", STALE)
    step = last_step(trainer)

    def margin(sequence):
        reference = trainer.learner.forward([sequence], weights="reference")[0].logprobs
        return (logprobs_of(step.model, sequence, 1.0) - reference).sum()

    def loss_with(weight):
        pairs = [
            pair for pair in zip(step.sequences[::2], step.sequences[1::2], strict=True) if not pair[0].columns["idle"]
        ]
        weights = [weight(sum(log_ratios(step, side, 0.9).sum() for side in pair)) for pair in pairs]
        costs = [-(0.1 * (margin(chosen) - margin(rejected))).sigmoid().log() for chosen, rejected in pairs]
        return torch.stack(weights) @ torch.stack(costs) / (len(step.sequences) / 2)

    assert_gradient(step, loss_with)


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("distillation", {"temperature": 0.8}),
        ("gkd", {"lmbda": 1.0, "beta": 1.0}),
        ("sdft", {"generate_from_teacher": True}),
        ("sdft", {"distillation_is_clip": None}),
    ],
    ids=str,
)
def test_a_divergence_is_weighed_by_the_tokens_before_it(runs, case, options):
    if case == "sdft":
        options = options | {
            "distillation_mode": "full_logits",
            "distillation_alpha": 1.0,
            "teacher_model_kind": "base",
        }
    step = last_step(runs(case, STALE | options))
    teacher = type(step.model).from_pretrained(runs.model if case == "sdft" else runs.teacher).requires_grad_(False)
    temperature, total = 1.0 if case == "gkd" else step.temperature, sum(len(s.at) for s in step.sequences)

    def loss_of(sequence, weight):
        view = sequence.teacher.view or sequence
        ours, theirs = distributions(step.model, sequence, temperature), distributions(teacher, view, temperature)
        sampled = view.with_columns(**sequence.columns) if "generate_from_teacher" in options else sequence
        own = log_ratios(step, sampled, step.temperature)
        divisor = len(sequence.at) * len(step.sequences) if case == "sdft" else total
        return weight(own.cumsum(0) - own) @ (ours.exp() * (ours - theirs)).sum(-1) / divisor

    assert_gradient(step, lambda weight: sum(loss_of(sequence, weight) for sequence in step.sequences))


def test_ssd_on_the_live_model_weighs_a_token_by_all_up_to_it(runs):
    step = last_step(runs("ssd", STALE | {"sample_from_live_model": True}))

    def loss_with(weight):
        terms = [weight(log_ratios(step, s, 0.7).cumsum(0)) * logprobs_of(step.model, s, 1.0) for s in step.sequences]
        return -torch.cat(terms).mean()

    assert_gradient(step, loss_with)


@pytest.mark.parametrize(("case", "options"), [("ssd", {}), ("gkd", {"lmbda": 0.0, "seq_kd": True})])
def test_samples_of_weights_that_never_change_are_left_as_they_are(runs, case, options):
    prefetcher, plain = (last_step(runs(case, STALE | options | {"max_staleness": k})) for k in (1, 0))
    assert torch.equal(prefetcher.gradient, plain.gradient)


def test_online_dpo_refuses_a_pair_of_different_tasks(runs):
    class Drawn:
        numbers = itertools.count()

        def reset(self, **_):
            return f" {next(self.numbers)}"

    with pytest.raises(InputError, match=r"different prompts.*seed"):
        runs("online_dpo", environment_factory=Drawn).train()


def sevens(completion_ids, **_):
    return [ids.count(SEVEN) / 12 for ids in completion_ids]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A student, and a teacher that nearly always writes 7."""
    student, teacher = (digits.save_digits(tmp_path_factory.mktemp(name)) for name in ("student", "teacher"))
    model = tiny_model(vocab_size=11, eos_token_id=0, initializer_range=0.1)
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 10
        model.lm_head.weight[SEVEN, 0] = 1
    model.save_pretrained(teacher)
    return student, teacher


LENGTH = {"max_completion_length": 12}
GROUPS = LENGTH | {"num_generations": 4}
LEARNERS = {
    "rloo": ("RLOO", GROUPS | {"beta": 0.0}),
    "gspo": ("GRPO", GROUPS | {"importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4}),
    "luspo": ("GRPO", GROUPS | {"loss_type": "luspo", "importance_sampling_level": "sequence"}),
    "vespo": ("GRPO", GROUPS | {"loss_type": "vespo"}),
    "online dpo": ("OnlineDPO", {"max_new_tokens": 12}),
    "distillation": ("Distillation", LENGTH),
    "gkd": ("GKD", {"max_new_tokens": 12, "lmbda": 1.0}),
    "ssd": ("SSD", LENGTH | {"temperature": 0.5, "sample_from_live_model": True, "filter_empty": False}),
}


@pytest.mark.parametrize("case", LEARNERS)
def test_a_method_learns_from_samples_that_are_two_steps_old(models, case, tmp_path):
    (student, teacher), (method, options) = models, LEARNERS[case]
    options = options | {"max_staleness": 2, "max_steps": 20, "learning_rate": 4e-3, "lr_scheduler_type": "constant"}
    options |= {"per_device_train_batch_size": 16, "use_cpu": True, "bf16": False, "save_strategy": "no"}
    given = {"teacher_model": teacher} if method in ("Distillation", "GKD") else {"reward_funcs": sevens}
    trainer = getattr(burnish, f"{method}Trainer")(
        model=student,
        args=getattr(burnish, f"{method}Config")(str(tmp_path), logging_steps=1, disable_tqdm=True, **options),
        train_dataset=[{"prompt": prompt, "completion": "1"} for prompt in digits.PROMPTS * 4],
        **({} if method == "SSD" else given),
    )
    steps = digits.watch(trainer).steps
    assert trainer.state.log_history[-2]["staleness/max"] == 2
    if method == "SSD":  # which sharpens whatever the model does
        assert trainer.state.log_history[-2]["entropy"] < 0.3 * trainer.state.log_history[0]["entropy"]
        return
    first, last = (
        fmean(t == SEVEN for step in part for s in step for t in s.targets) for part in (steps[:3], steps[-3:])
    )
    assert first < 0.15 and last > 0.75, (first, last)
