import numpy as np
import pytest
import torch

from burnish import Batch, Scores, Sequence
from burnish.objectives import ClippedPolicyLoss
from burnish.objectives.advantages import flat_groups, group_advantages, weighted_sum
from burnish.objectives.metrics import combine, detach
from burnish.objectives.reductions import token_weights

NAN = float("nan")


def evaluate(loss, logprobs, reference=None, **columns):
    logprobs = torch.tensor(logprobs, requires_grad=True)
    sequence = Sequence.from_completion([0], [1] * len(logprobs)).with_columns(**columns)
    scores = Scores(logprobs, entropy=torch.zeros(len(logprobs)), reference=reference and torch.tensor(reference))
    value, metrics = loss(scores, Batch([sequence], torch.device("cpu")))
    value.backward()
    return value.item(), logprobs.grad.tolist(), combine([detach(metrics)])


def test_a_masked_token_cannot_overflow_the_kl():
    loss = ClippedPolicyLoss(beta=1.0)
    value, gradient, _ = evaluate(loss, [-1.0, -200.0], [-1.1, 0.0], weights=[1, 0], advantages=0)
    assert value == pytest.approx(0.00484, abs=5e-6)
    assert gradient == pytest.approx([0.1, 0.0], abs=1e-6)


def test_clipping_blocks_only_moves_that_have_gone_far_enough():
    ratios, advantages = np.array([0.5, 0.5, 1.5, 1.5, 3.0]), [1, -1, 1, -1, -1]
    loss = ClippedPolicyLoss(epsilon_low=0.2, epsilon_high=0.3, delta=2.0)
    old = -2 - np.log(ratios)
    value, gradient, metrics = evaluate(loss, [-2.0] * 5, weights=1, advantages=advantages, old_logprobs=old)
    assert value == pytest.approx(-0.5 + 0.8 - 1.3 + 1.5 + 2.0)
    assert gradient == pytest.approx([-0.5, 0, 0, 1.5, 0])
    assert [metrics[f"clip_ratio/{side}_mean"] for side in ("low", "high", "region")] == pytest.approx([0.2, 0.2, 0.4])


@pytest.mark.parametrize("scale", ["group", "batch", "none"])
@pytest.mark.parametrize("rewards", [[1, 1, NAN], [0.35] * 8, [0.1] * 3, [NAN, NAN], [2, NAN]])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_flat_groups_have_advantages_of_exactly_zero(rewards, scale, dtype):
    group = torch.tensor([rewards], dtype=dtype)
    assert flat_groups(group).tolist() == [True]
    assert group_advantages(group, scale).tolist() == [[0.0] * len(rewards)]


def test_a_sample_without_any_reward_neither_wins_nor_moves_the_mean():
    rewards = weighted_sum(torch.tensor([[[-1, NAN], [NAN, NAN], [-1, -1]]]), torch.tensor([1.0, 2.0]))
    assert group_advantages(rewards, "none").tolist() == [[1.0, 0.0, -1.0]]
    assert group_advantages(rewards)[0].tolist() == pytest.approx([1 / (2**0.5 + 1e-4), 0, -1 / (2**0.5 + 1e-4)])


def test_a_masked_row_leaves_the_token_count_but_not_the_row_count():
    lengths = np.array([2, 0])
    assert token_weights(lengths, "token")[0] == 1 / 2
    assert token_weights(lengths, "sequence")[0] == 1 / 4
    assert token_weights(lengths, "constant", max_length=8)[0] == 1 / 16
    assert np.isfinite(token_weights(np.array([0, 0]), "token")).all()
