"""GRPO's options and RLOO give TRL's update and TRL's logs, over several steps on the same tokens."""

import pytest
import trl
from digits import assert_same, build, replaying, save_digits, sometimes, train, varied, watch

import burnish

REUSED = {"num_iterations": 2}
TIGHT = REUSED | {"epsilon": 0.01, "epsilon_high": 0.02}
SYNCED = {"beta": 0.5, "sync_ref_model": True, "ref_model_sync_steps": 2, "ref_model_mixup_alpha": 0.4}
ADAPTIVE = {"use_adaptive_entropy": True, "entropy_coef": 0.3, "entropy_coef_delta": 0.2, "entropy_coef_max": 0.8}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_digits(tmp_path_factory.mktemp("digits"))


def compare(method, folder, options, rewards, unlike=()):
    ours = watch(build(burnish, method, folder, options, rewards))
    with replaying(ours.sampled):
        assert_same(ours, *train(build(trl, method, folder, options, rewards)), unlike)


@pytest.mark.parametrize(
    "options",
    [
        TIGHT | {"loss_type": "bnpo", "mask_truncated_completions": True, "top_entropy_quantile": 0.4},
        TIGHT | {"loss_type": "luspo", "importance_sampling_level": "sequence", "beta": 0.1},
        REUSED | {"loss_type": "cispo", "epsilon_high": 1.02, "off_policy_mask_threshold": 0.01},
        REUSED | {"loss_type": "sapo", "sapo_temperature_pos": 3.0, "sapo_temperature_neg": 6.0},
        REUSED | {"loss_type": "vespo", "vespo_k_pos": 1.0, "vespo_lambda_pos": 4.0, "vespo_k_neg": 5.0},
        {"loss_type": "grpo", "entropy_coef": 0.5, "top_entropy_quantile": 0.5, "temperature": 0.8},
        ADAPTIVE | {"entropy_target": 5.0},
        ADAPTIVE | {"entropy_target": 0.1},
        SYNCED,
    ],
    ids=str,
)
def test_grpo(options, folder):
    compare("GRPO", folder, options, [varied, sometimes])


def test_grpo_normalizes_each_reward_first(folder):
    options = {"multi_objective_aggregation": "normalize_then_sum", "reward_weights": [0.5, 2.0]}
    compare("GRPO", folder, options, [varied, sometimes])


@pytest.mark.parametrize(
    ("options", "rewards", "unlike"),
    [
        (SYNCED | {"reward_clip_range": (0.5, 3.0), "reward_weights": [2.0, 0.5]}, [varied, sometimes], []),
        (TIGHT | {"beta": 0.0}, [varied], []),
        # TRL counts masked completions in its clip ratios, and keeps a constant for each in its loss.
        (TIGHT | {"normalize_advantages": True, "mask_truncated_completions": True}, [varied], ["loss", "clip_ratio/"]),
        # TRL does not count a group with only one reward as flat.
        ({"normalize_advantages": True, "temperature": 0.7}, [sometimes], ["frac_reward_zero_std"]),
    ],
)
def test_rloo(options, rewards, unlike, folder):
    compare("RLOO", folder, options, rewards, unlike)
