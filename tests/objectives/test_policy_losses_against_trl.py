"""Each of TRL's policy losses, away from the weights that sampled: the same value, gradient and metrics."""

from dataclasses import replace

import pytest
import torch
import trl
from sampled_tables import ours, table, trl_outcome, trl_trainer

from burnish.objectives.policy_gradient import PolicyLoss
from burnish.objectives.surrogates import Cispo, Clip, Sapo, Vespo

CLIP = {"epsilon": 0.2, "epsilon_high": 0.1}
LOSSES = {
    "grpo": (CLIP, Clip(0.2, 0.1), "sequence"),
    "dapo": (CLIP | {"delta": 1.15}, Clip(0.2, 0.1, 1.15), "generation"),
    "bnpo": (CLIP, Clip(0.2, 0.1), "token"),
    "dr_grpo": (CLIP, Clip(0.2, 0.1), "constant"),
    "luspo": (CLIP, Clip(0.2, 0.1), "sum"),
    "cispo": ({"epsilon_high": 1.02}, Cispo(1.02), "generation"),
    "sapo": ({"sapo_temperature_pos": 0.7, "sapo_temperature_neg": 2.0}, Sapo(0.7, 2.0), "sequence"),
    "vespo": ({"vespo_k_pos": 1.5, "vespo_lambda_neg": 0.5}, Vespo(k_pos=1.5, lambda_neg=0.5), "generation"),
}
EXTRAS = {
    "kl": ({"beta": 0.3}, {"beta": 0.3}),
    "plain kl": ({"beta": 0.3, "use_bias_correction_kl": False}, {"beta": 0.3, "bias_correction": False}),
    "entropy mask": ({"top_entropy_quantile": 0.4}, {"top_entropy_quantile": 0.4}),
    "off-policy mask": ({"off_policy_mask_threshold": 0.0}, {"off_policy_threshold": 0.0}),
    "bonus": ({"entropy_coef": 0.2}, {"entropy_coef": 0.2}),
}
TOGETHER = ("off-policy mask", "entropy mask", "kl", "bonus")


def theirs(method, folder, options):
    data = table()
    trainer = trl_trainer(getattr(trl, f"{method}Trainer"), getattr(trl, f"{method}Config"), folder, options)
    trainer._get_per_token_logps_and_entropies = lambda *_, **__: (*data.logprobs_and_entropy(), None)
    inputs = data.trl_inputs() | {"old_logps": (data.sampled(data.old) * data.mask).sum(-1)}
    return trl_outcome(trainer, inputs, data.logits)


def assert_same(found, expected):
    assert found[0] == pytest.approx(expected[0], rel=1e-4)
    torch.testing.assert_close(found[1], expected[1], rtol=1e-4, atol=1e-7)
    assert {name: found[2].get(name) for name in expected[2]} == pytest.approx(expected[2], rel=1e-4)


@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize(
    ("name", "extras"),
    [*((name, extras) for name in LOSSES for extras in ((), TOGETHER)), *(("dapo", (extra,)) for extra in EXTRAS)],
    ids=str,
)
def test_grpo_losses(name, extras, level, tmp_path):
    options, surrogate, reduction = LOSSES[name]
    options, loss = options | {"loss_type": name, "importance_sampling_level": level}, PolicyLoss(surrogate, level)
    for extra in extras:
        before = ours(loss, reduction)
        options, loss = options | EXTRAS[extra][0], replace(loss, **EXTRAS[extra][1])
        assert not torch.allclose(ours(loss, reduction)[1], before[1]), f"the {extra} does nothing on these samples"
    assert_same(ours(loss, reduction), theirs("GRPO", tmp_path, options))


def test_rloo_clips_the_ratio_of_the_whole_completion(tmp_path):
    found = ours(PolicyLoss(Clip(0.2, 0.1), "product"), "sequence")
    expected = theirs("RLOO", tmp_path, CLIP | {"beta": 0.0})
    assert 0 < found[2]["clip_ratio/region_mean"] < 1
    assert_same(found, expected)
