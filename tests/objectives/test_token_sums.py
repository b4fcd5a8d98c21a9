import math

import pytest
import torch

from burnish.errors import InputError
from burnish.objectives import Batch, Scores
from burnish.objectives.token_sums import token_sum
from burnish.sequence import Sequence

RATIOS, ADVANTAGES = [0.5, 0.5, 5, 5, 1], [1, -2, 3, -4, 0]
SAMPLED = {"logprobs": [-2 - math.log(ratio) for ratio in RATIOS], "advantages": ADVANTAGES}
BOUNDS = {"clip_low_threshold": 0.6, "clip_high_threshold": 2}
HALF, FIVE = math.log(0.5), math.log(5)


def evaluate(name, config, columns):
    """Every logprob is -2."""
    logprobs = torch.full((5,), -2.0, requires_grad=True)
    batch = Batch([Sequence(range(5), range(5), range(5), columns)], logprobs.device)
    loss, _ = token_sum(name, config)(Scores(logprobs), batch)
    loss.backward()
    return loss.item(), logprobs.grad.tolist()


@pytest.mark.parametrize(
    ("name", "config", "loss", "gradient"),
    [
        ("cross_entropy", {}, -4, [-1, 2, -3, 4, 0]),
        ("importance_sampling", {}, 5.5, [-0.5, 1, -15, 20, 0]),
        ("ppo", {}, -0.5 + 1.6 - 3.6 + 20, [-0.5, 0, 0, 20, 0]),
        ("ppo", BOUNDS, -0.5 + 1.2 - 6 + 20, [-0.5, 0, 0, 20, 0]),
        ("cispo", {}, 2 * (0.5 - 1 + 12 - 16), [-0.5, 1, -12, 16, 0]),
        ("cispo", BOUNDS, 2 * (0.6 - 1.2 + 6 - 8), [-0.6, 1.2, -6, 8, 0]),
        ("dro", {"beta": 1}, -4 + HALF**2 + FIVE**2, [HALF - 1, HALF + 2, FIVE - 3, FIVE + 4, 0]),
    ],
)
def test_worked_cases(name, config, loss, gradient):
    found = evaluate(name, config, {"weights": ADVANTAGES} if name == "cross_entropy" else SAMPLED)
    assert found == (pytest.approx(loss, abs=1e-4), pytest.approx(gradient, abs=1e-4))


def test_a_ratio_that_would_overflow_does_no_harm_without_an_advantage():
    assert evaluate("importance_sampling", {}, {"logprobs": [-1e4] * 5, "advantages": [0] * 5}) == (0, [0] * 5)


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("gspo", {}, "'gspo' is not supported"),
        ("ppo", {"beta": 1}, "no setting 'beta'"),
        ("dro", {"beta": math.nan}, "beta=nan"),
        ("ppo", {"clip_high_threshold": 0.2}, "bound the ratio itself"),
    ],
)
def test_anything_else_is_refused_by_name(name, config, message):
    with pytest.raises(InputError, match=message):
        token_sum(name, config)
