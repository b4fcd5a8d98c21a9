"""Advantages and self-steering coefficients, on cases worked out from their formulas."""

import math

import numpy as np
import pytest
import torch

from burnish import InputError, Scores, Sequence
from burnish.algorithms.controllers import EntropyController, KLPenalty
from burnish.algorithms.credit import Credit
from burnish.sequence import Episode

NAN = math.nan


def sequence(length=1, mask=1, **columns):
    return Sequence.from_completion([1], [2] * length).with_columns(mask=mask, **columns)


def assigned(credit, batch, rewards, column="advantages"):
    groups = credit.assign(batch, torch.tensor(rewards, dtype=torch.float64))
    return np.hstack([sequence.columns[column] for group in groups for sequence in group]).tolist()


def whitened(values):
    return pytest.approx(((values - np.mean(values)) / np.std(values, ddof=1)).tolist(), abs=1e-6)


@pytest.mark.parametrize(
    ("estimator", "rewards", "expected"),
    [
        ("rloo", [1, 2, 6], [-3, -1.5, 4.5]),
        ("rloo", [1, NAN, 6], [-5, 0, 5]),
        ("rloo", [NAN, NAN, 6], [0, 0, 0]),
        ("maxrl", [1, 0, 0, 0], [3, -1, -1, -1]),
        ("maxrl", [0, 0], [0, 0]),
        ("maxrl", [1, NAN, 3], [-0.5, 0, 0.5]),
    ],
)
def test_a_group_estimator(estimator, rewards, expected):
    found = assigned(Credit(estimator=estimator), [sequence() for _ in rewards], [rewards])
    assert found == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("estimator", ["grpo", "rloo", "maxrl"])
@pytest.mark.parametrize("rewards", [[1, 1, NAN], [0.35] * 8, [0.1] * 3])
def test_equal_rewards_give_exactly_nothing(estimator, rewards):
    credit = Credit(estimator=estimator, scale="batch")
    assert assigned(credit, [sequence() for _ in rewards], [rewards]) == [0] * len(rewards)


def test_reinforce_whitens_discounted_returns_over_trained_tokens_only():
    batch = [sequence(3, penalties=[0.5, 0, 1]), sequence(2), sequence(2, mask=0)]
    found = assigned(Credit(estimator="reinforce++", gamma=0.5), batch, [[5], [2], [100]])
    assert (found[:5], found[5:]) == (whitened([0.5, 2, 4, 1, 2]), [0, 0])


def test_gae_steps_over_text_that_the_model_did_not_write():
    interrupted = Sequence.from_mask([1] * 7, [0, 1, 0, 0, 0, 1, 1]).with_columns(mask=1, old_values=[1, 4, 2])
    credit = Credit(estimator="gae", gamma=0.5, lambd=0.5)
    # The residuals are 0.5 * 4 - 1, 0.5 * 2 - 4 and 10 - 2, and each step back keeps a quarter.
    assert assigned(credit, [interrupted], [[10]]) == whitened([0.75, -1, 8])
    assert assigned(credit, [interrupted], [[10]], "returns") == [1.75, 3, 10]


@pytest.mark.parametrize("mask", [0, 1])
def test_whitening_one_token_or_none_gives_zero(mask):
    assert assigned(Credit(estimator="reinforce++"), [sequence(mask=mask)], [[3]]) == [0]


def test_batch_normalization_counts_tokens():
    found = assigned(Credit(scale="none", whiten_advantages=True), [sequence(3), sequence(1)], [[0, 2]])
    assert found == whitened([-1, -1, -1, 1])


def test_maxrl_refuses_a_negative_reward():
    group = [Episode(sequence(), "stop", np.array([reward]), "") for reward in (1.0, -2.0)]
    with pytest.raises(InputError, match=r"maxrl.*-2"):
        Credit(estimator="maxrl").rewards([group], torch.ones(1))


@pytest.mark.parametrize(("target", "factor"), [(None, 1), (0.1, 1.02), (10, 0.98), (1.25 / 1.1, 1.01)])
def test_the_price_of_kl_follows_its_target(target, factor):
    penalty = KLPenalty(0.5, "k2", target, horizon=20)
    scores = [Scores(torch.tensor([-1.0, -1]), reference=torch.tensor(then)) for then in ([-2.0, -3], [-200.0, 0])]
    [charged, _], metrics = penalty.apply([sequence(2), sequence(2, mask=0)], scores)
    assert (charged.columns["penalties"].tolist(), metrics["kl"]) == ([0.25, 1], 1.25)
    assert penalty.coefficient == pytest.approx(0.5 * factor)


def test_the_entropy_bonus_is_paid_only_after_a_step_at_or_below_the_target():
    controller = EntropyController(1, target=0.5, delta=1, lowest=1, highest=3)
    assert [controller.next_bonus(entropy) for entropy in (0.5, 0.1, 0.1, 0.9, 0.9, 0.9, 0.2)] == [2, 3, 3, 0, 0, 0, 2]
