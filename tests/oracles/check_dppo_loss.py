"""DPPO's four divergences against TRL 1.8.0, the last release that has them."""

import pytest
import torch
from old_trl import in_old_trl
from sampled_tables import ours, table, trl_outcome, trl_trainer

from burnish.objectives.policy_gradient import PolicyLoss
from burnish.objectives.surrogates import TrustRegion

BOUNDS = {"binary_tv": (0.05, 0.08), "binary_kl": (0.01, 0.02), "topk_tv": (0.12, 0.18), "topk_kl": (0.05, 0.08)}
TOP_K, CAP, BETA = 3, 1.3, 0.3


def trls_outcomes(folder):
    from trl.experimental.dppo import DPPOConfig, DPPOTrainer

    data, outcomes = table(), {}
    # The sampler's likeliest tokens, with the sampled one last if it is not among them.
    ids = data.old.scatter(-1, data.tokens[..., None], torch.inf).topk(TOP_K).indices.flip(-1)
    inputs = data.trl_inputs() | {
        "sampling_per_token_logps": data.sampled(data.old),
        "sampling_topk_token_ids": ids,
        "sampling_topk_logps": data.old.gather(-1, ids),
    }
    for name, (low, high) in BOUNDS.items():
        options = {"divergence_type": name, "divergence_topk": TOP_K, "clip_ratio_c": CAP, "beta": BETA}
        trainer = trl_trainer(DPPOTrainer, DPPOConfig, folder, options | {"epsilon": low, "epsilon_high": high})
        trainer._get_per_token_logps_and_entropies = lambda *_, **__: (*data.logprobs_and_entropy(), None)
        trainer._get_per_token_logps_with_topk = lambda *_, **__: (
            *data.logprobs_and_entropy(),
            data.logits.log_softmax(-1).gather(-1, ids),
        )
        outcomes[name] = trl_outcome(trainer, inputs, data.logits)
    return outcomes


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    return in_old_trl("1.8.0", trls_outcomes, str(tmp_path_factory.mktemp("dppo")))


@pytest.mark.parametrize("name", BOUNDS)
def test_value_gradient_and_metrics(name, theirs):
    loss = PolicyLoss(TrustRegion(name, *BOUNDS[name], CAP, TOP_K), beta=BETA, bias_correction=False)
    (value, gradient, metrics), expected = ours(loss, "generation"), theirs[name]
    assert value == pytest.approx(expected[0], rel=1e-4)
    torch.testing.assert_close(gradient, expected[1], rtol=1e-4, atol=1e-7)
    assert 0 < metrics["mask_ratio/positive_adv_mean"] < 1 and 0 < metrics["mask_ratio/negative_adv_mean"] < 1
    own = {key: number for key, number in expected[2].items() if not key.startswith("advantages/")}
    assert {key: metrics.get(key) for key in own} == pytest.approx(own, rel=1e-4)
