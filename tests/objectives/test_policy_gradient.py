import numpy as np
import pytest
import torch

from burnish import Batch, Scores, Sequence
from burnish.objectives import ClippedPolicyLoss
from burnish.objectives.advantages import flat_groups, group_advantages, weighted_sum
from burnish.objectives.metrics import combine, detach
from burnish.objectives.policy_gradient import PolicyLoss, ValueLoss
from burnish.objectives.reductions import token_weights
from burnish.objectives.surrogates import (
    Cispo,
    Clip,
    ClipCov,
    Imitation,
    ImportanceSampling,
    KLCov,
    RolloutIS,
    Sapo,
    TrustRegion,
    Vespo,
    with_candidates,
)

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


RATIOS, SIGNS = np.array([0.5, 0.9, 1.1, 6.0]), [1, -1, 2, -1]


@pytest.mark.parametrize(
    ("surrogate", "value", "gradient"),
    [
        (Clip(cap=3.0), -0.5 + 0.9 - 2.2 + 3, [-0.5, 0.9, -2.2, 0]),
        (Cispo(cap=5.0, floor=0.7), 2 * (0.7 - 0.9 + 2.2 - 5), [-0.7, 0.9, -2.2, 5]),
        (Cispo(from_sampler=True), 2 * (0.5 - 0.9 + 2.2 - 5), [-0.5, 0.9, -2.2, 5]),
        (RolloutIS(), 2 * (-0.9 + 2.2), [0, 0.9, -2.2, 0]),
        (ImportanceSampling(), -0.5 + 0.9 - 2.2 + 6, [-0.5, 0.9, -2.2, 6]),
        (Imitation(), 8, [-1] * 4),
    ],
    ids=str,
)
def test_surrogates_on_worked_cases(surrogate, value, gradient):
    start, other = ("sampler_logprobs", "old_logprobs")[:: 1 if surrogate.from_sampler else -1]
    columns = {start: -2 - np.log(RATIOS), other: -1}
    found = evaluate(PolicyLoss(surrogate), [-2.0] * 4, weights=1, advantages=SIGNS, **columns)
    assert found[0] == pytest.approx(value, rel=1e-5)
    assert found[1] == pytest.approx(gradient, rel=1e-5)


def test_gspo_shares_the_ratio_but_gives_each_token_its_own_advantage():
    columns = {"weights": [1, 1, 0], "advantages": [1, -3, 5], "old_logprobs": -2 - np.log([1.21, 1, 9])}
    value, gradient, _ = evaluate(PolicyLoss(level="sequence_token"), [-2.0] * 3, **columns)
    assert (value, *gradient) == pytest.approx([2.2, -1.1, 3.3, 0], rel=1e-5)
    assert evaluate(PolicyLoss(Clip(high=0.05), "sequence_token"), [-2.0] * 3, **columns)[1][0] == 0


# Both are centred on 0 and -4 over the counted tokens, so the covariances are 3, 2, 0, 1, 6 and one without weight.
COVARIED = [-1.0, -2.0, -4.0, -5.0, -8.0, -0.1]
COVARYING = {"weights": [1, 1, 1, 1, 1, 0], "advantages": [1, 1, 0.5, -1, -1.5, 9]}


def test_kl_cov_ties_the_tokens_of_highest_covariance():
    ratio, old = np.exp(0.1), np.array(COVARIED) - 0.1
    value, gradient, _ = evaluate(PolicyLoss(KLCov(0.4, 2.0)), COVARIED, old_logprobs=old, **COVARYING)
    assert value == pytest.approx(2 * 2.0 * 0.1, abs=1e-5)
    assert gradient == pytest.approx([2 - ratio, -ratio, -ratio / 2, ratio, 2 + 1.5 * ratio, 0], rel=1e-5)


def test_clip_cov_drops_a_few_unclipped_tokens_within_its_bounds():
    def dropped(share, moved=0):
        old = np.array(COVARIED) - moved
        _, gradient, _ = evaluate(PolicyLoss(ClipCov(fraction=share)), COVARIED, old_logprobs=old, **COVARYING)
        return [index for index in range(5) if gradient[index] == 0]

    assert dropped(1.0) == [0, 1]
    assert dropped(0.0002) in ([0], [1])
    for clipped in np.eye(6)[:2]:  # the one that is drawn is never the one that is clipped anyway
        assert dropped(0.0002, clipped) == [0, 1]


@pytest.mark.parametrize(
    ("estimator", "values", "slopes"),
    [
        ("k1", [0.5, -1], [1, 1]),
        ("abs", [0.5, 1], [1, -1]),
        ("k2", [0.125, 0.5], [0.5, -1]),
        ("k3", [np.exp(-0.5) - 0.5, np.e - 2], [1 - np.exp(-0.5), 1 - np.e]),
    ],
)
def test_kl_estimators(estimator, values, slopes):
    loss = PolicyLoss(beta=2.0, kl_estimator=estimator, bias_correction=False)
    value, gradient, metrics = evaluate(loss, [-1.0, -2.0], [-1.5, -1.0], weights=0.5, advantages=0)
    assert (value, metrics["kl"], *gradient) == pytest.approx([sum(values), np.mean(values), *slopes])


def test_the_trust_region_blocks_only_large_moves_away_from_the_sampler():
    now, then = np.array([0.6, 0.6, 0.2, 0.2, 0.004]), np.array([0.4, 0.4, 0.4, 0.4, 0.001])
    columns = {"weights": 1, "advantages": [1, -1, 1, -1, 1], "sampler_logprobs": np.log(then)}
    _, gradient, metrics = evaluate(PolicyLoss(TrustRegion(cap=3.0)), np.log(now).tolist(), **columns)
    assert gradient == pytest.approx([0, 1.5, -0.5, 0, -3], rel=1e-5)
    assert metrics["mask_ratio/overall_mean"] == pytest.approx(0.4)


def test_a_sampled_token_takes_the_last_place_among_the_candidates():
    top = {"top_tokens": torch.tensor([[4, 7], [4, 7]]), "top_logprobs": torch.tensor([[-1.0, -2.0]] * 2)}
    found = with_candidates(Sequence.from_completion([0], [4, 5]), Scores(torch.tensor([-1.0, -6.0]), **top))
    assert found.candidates.tolist() == [[4, 7], [4, 5]]
    assert found.columns["sampler_candidate_logprobs"].tolist() == [[-1, -2], [-1, -6]]


SURROGATES = [Clip(), Cispo(), Sapo(), Vespo(), RolloutIS(), ImportanceSampling(), Imitation(), TrustRegion()]
LOSSES = [
    *map(PolicyLoss, [*SURROGATES, ClipCov(fraction=0.3, lower=0.0), KLCov()]),
    *(PolicyLoss(level=level) for level in ("sequence", "sequence_token", "product")),
    PolicyLoss(beta=0.1, off_policy_threshold=0.0),
    PolicyLoss(entropy_coef=0.1),
    PolicyLoss(entropy_coef=0.1, top_entropy_quantile=0.5),
]


def gradient_of(loss, batches, **columns):
    """Four random sequences of five targets. Each of `batches` lists units, and each unit its sequences' numbers."""
    torch.manual_seed(0)
    inputs, (advantages, drift) = (-3 * torch.rand(2, 4, 5)).requires_grad_(), torch.randn(2, 4, 5)
    old = inputs[0].detach() + drift / 4
    sequences = [
        Sequence.from_completion([0], range(row, row + 5))
        .with_columns(weights=1, entropy_weights=1, advantages=advantages[row])
        .with_columns(old_logprobs=old[row], sampler_logprobs=old[row])
        .with_columns(**columns)
        for row in range(4)
    ]
    for units in batches:
        rows = [row for unit in units for row in unit]
        scores = Scores(inputs[0, rows].flatten(), -inputs[1, rows].flatten(), reference=old[rows].flatten())
        batch = Batch([sequences[row] for row in rows], torch.device("cpu"), list(map(len, units)))
        value, _ = loss(scores, batch)
        assert value.isfinite()
        value.backward()
    return inputs.grad


@pytest.mark.parametrize("loss", LOSSES, ids=str)
def test_a_loss_is_right_about_what_it_needs(loss):
    together = gradient_of(loss, [[[0, 1], [2, 3]]])
    torch.testing.assert_close(gradient_of(loss, [[[2, 3]], [[0, 1]]]), together)
    assert torch.allclose(gradient_of(loss, [[[0], [1], [2], [3]]]), together) != loss.needs_whole_parts
    assert torch.equal(gradient_of(loss, [[[0, 1], [2, 3]]], old_logprobs=-1), together) != loss.needs_old_logprobs
    assert bool(gradient_of(loss, [[[0, 1]]], advantages=0).any()) != loss.idle_without_advantage


@pytest.mark.parametrize("loss", LOSSES, ids=str)
def test_no_weight_gives_no_gradient_and_no_ratio_overflows(loss):
    assert not gradient_of(loss, [[[0, 1]]], weights=0, entropy_weights=0).any()
    assert gradient_of(loss, [[[0, 1]]], old_logprobs=-200, sampler_logprobs=-200).isfinite().all()


def test_the_critic_earns_nothing_for_moving_beyond_the_clip():
    values = torch.tensor([0.1, 0.5, -0.5, 7.0], requires_grad=True)
    sequence = Sequence.from_completion([0], [1] * 4).with_columns(weights=[1, 1, 1, 0], old_values=0, returns=1)
    value, metrics = ValueLoss(0.2, 3.0)(Scores(torch.zeros(4), values=values), Batch([sequence], torch.device("cpu")))
    value.backward()
    expected = (0.9**2 + 0.8**2 + 1.5**2) / 2
    assert (value.item(), *values.grad.tolist()) == pytest.approx([3 * expected, -2.7, 0, -4.5, 0])
    assert combine([detach(metrics)]) == pytest.approx(
        {"critic_loss": expected, "values_mean": 0.1 / 3, "values_clipfrac": 1 / 3}
    )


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
