"""GRPO's pieces in whole runs: each option reaches the update, they combine, they learn, and misuse is refused."""

from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from digits import build, save_digits, sometimes, varied, watch
from plain import distance, plain_gradient, plain_logprobs

import burnish
from burnish import DPPOConfig, GFPOConfig, GRPOConfig, InputError, RLOOConfig


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_digits(tmp_path_factory.mktemp("digits"))


def run(folder, rewards=varied, method="GRPO", **options):
    return watch(build(burnish, method, folder, options, rewards))


def flat_if_short(prompts, completion_ids, **_):
    """Groups are flat for the two prompts of one digit."""
    return [reward * (len(prompt) > 1) for prompt, reward in zip(prompts, varied(completion_ids), strict=True)]


def prompt_of(sequence):
    return tuple(sequence.tokens[: sequence.at[0] + 1])


@pytest.mark.parametrize("name", ["token_mean", "sequence_mean", "seq_mean_token_sum_norm", "prompt_mean"])
def test_a_reduction_gives_its_gradient(name, folder):
    ran = run(folder, loss_reduction=name, per_device_train_batch_size=2, gradient_accumulation_steps=4, max_steps=1)
    [batch], tokens = ran.steps, Counter()
    for sequence in batch:
        tokens[prompt_of(sequence)] += len(sequence.at)

    def divisor(sequence):
        return {
            "token_mean": tokens.total(),
            "sequence_mean": 8 * len(sequence.at),
            "seq_mean_token_sum_norm": 8 * 7,
            "prompt_mean": 2 * tokens[prompt_of(sequence)],
        }[name]

    weighed = [s.with_columns(weights=s.columns["advantages"] / divisor(s)) for s in batch]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert distance(ran.update, -0.03 * plain_gradient(model, weighed)) < 1e-4


REUSED = {"num_iterations": 3, "max_steps": 3, "learning_rate": 0.1}
IN_REWARD = {"beta": 1.0, "use_kl_in_reward": True, "num_iterations": 1}


@pytest.mark.parametrize(
    ("options", "same"),
    [
        ({"policy_loss_type": "dual_clip", "clip_ratio_c": 1.01}, {"delta": 1.01}),
        ({"policy_loss_type": "gspo", "epsilon": 0.01}, {"importance_sampling_level": "sequence", "epsilon": 0.01}),
        ({"policy_loss_type": "cispo", "cispo_anchor": "rollout"}, {"loss_type": "cispo"}),
        ({"policy_loss_type": "sapo", "loss_reduction": "sequence_mean"}, {"loss_type": "sapo"}),
        ({"policy_loss_type": "importance_sampling"}, {"epsilon": 100.0}),
        ({"policy_loss_type": "rollout_is", "epsilon": 100.0}, {"epsilon": 100.0}),
        ({"policy_loss_type": "kl_cov", "ppo_kl_coef": 0.0}, {"epsilon": 100.0}),
    ],
    ids=str,
)
def test_two_spellings_of_one_method_agree(options, same, folder):
    assert distance(*(run(folder, **REUSED | one).update for one in (options, same))) < 1e-3


def test_rloo_is_grpo_with_other_pieces(folder):
    pieces = {"advantage_estimator": "rloo", "loss_type": "luspo", "kl_estimator_type": "k1"} | IN_REWARD
    assert distance(run(folder, **pieces).update, run(folder, method="RLOO", beta=1.0).update) < 1e-4


@pytest.mark.parametrize(
    ("base", "changes"),
    [
        ({}, {"advantage_batch_normalize": True, "policy_loss_type": "cross_entropy", "advantage_estimator": "maxrl"}),
        ({"loss_type": "cispo"}, {"cispo_eps_clip_low": 0.0}),
        ({"policy_loss_type": "kl_cov"}, {"kl_cov_frac": 0.9, "ppo_kl_coef": 3.0}),
        (
            {"policy_loss_type": "clip_cov", "clip_cov_lb": 0.0, "clip_cov_ratio": 0.2},
            {"clip_cov_ratio": 0.01, "clip_cov_lb": 0.5, "clip_cov_ub": 0.1},
        ),
        ({"beta": 1.0}, {"kl_estimator_type": "abs"}),
        (
            IN_REWARD | {"kl_ctrl_type": "adaptive", "kl_horizon": 8, "beta": 9.0, "kl_estimator_type": "abs"},
            {"kl_target": 100.0, "kl_horizon": 10000},
        ),
        (
            {"advantage_estimator": "gae", "num_iterations": 1, "steps_per_generation": 2},
            {"gamma": 0.5, "lambd": 0.5, "critic_learning_rate": 0.001},
        ),
    ],
    ids=str,
)
def test_each_option_changes_the_update(base, changes, folder):
    unchanged = run(folder, **REUSED | base).update
    for name, value in changes.items():
        assert distance(run(folder, **REUSED | base | {name: value}).update, unchanged) > 1e-3, name


def test_dynamic_sampling_draws_the_same_extra_prompts_each_time_and_counts_them(folder):
    first, second = (run(folder, flat_if_short, dynamic_sampling_type="filter") for _ in range(2))
    assert all(len(step) == 8 and all(len(prompt_of(s)) > 1 for s in step) for step in first.steps)
    extra = sum(entry["dynamic_sampling/extra_prompts"] for entry in first.logs)
    assert 0 < extra == sum(map(len, first.sampled.values())) / 4 - 8
    assert torch.equal(first.update, second.update)


def test_the_zero_variance_filter_takes_flat_groups_out_of_the_divisor(folder):
    [step] = run(folder, flat_if_short, zero_variance_filter=True, per_device_train_batch_size=24, max_steps=1).steps
    assert len(step) == 16
    assert sum(len(s.at) * float(s.columns["weights"]) for s in step) == pytest.approx(1)


def test_a_sample_with_no_reward_is_not_trained_on_without_a_group_to_sit_out(folder):
    ran = run(folder, sometimes, advantage_estimator="reinforce++", num_generations=1, per_device_train_batch_size=6)
    firsts = [int(sequence.targets[0]) for step in ran.steps for sequence in step]
    assert 0 < len(firsts) < 24
    assert all(first % 3 for first in firsts)


def test_a_replayed_group_is_judged_against_the_weights_that_sampled_it(folder):
    def flat_later(completion_ids, trainer_state, **_):
        return [reward * (trainer_state.global_step == 0) for reward in varied(completion_ids)]

    ran = run(folder, flat_later, "GRPOWithReplayBuffer", max_steps=2, epsilon=0.001)
    first, second = ({(*s.tokens, float(s.columns["advantages"])) for s in step} for step in ran.steps)
    assert first == second
    start = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for sequence in ran.steps[1]:
        np.testing.assert_allclose(
            sequence.columns["old_logprobs"], plain_logprobs(start, sequence).detach(), atol=1e-5
        )
    assert sum(len(s.at) * float(s.columns["weights"]) for s in ran.steps[1]) == pytest.approx(1)
    assert (ran.logs[1]["reward"], ran.logs[1]["replay/frac_replaced"]) == (0, 1)
    assert ran.logs[1]["clip_ratio/region_mean"] > 0


def test_dppos_loss_with_gfpos_filter_and_a_replay_buffer_is_one_config(folder):
    dppo = {"policy_loss_type": "dppo", "divergence_type": "topk_tv", "epsilon": 0.001}
    gfpo = {"num_remains_in_group": 3, "group_filter": "shortest"}
    ran = run(folder, flat_if_short, **dppo, **gfpo, replay_buffer_size=4, max_steps=6)
    for step in ran.steps:
        assert len(step) == 6
        for group in (step[:3], step[3:]):
            sampled = ran.sampled[prompt_of(group[0])]
            shortest = [sorted(sampled[start : start + 4], key=len)[:3] for start in range(0, len(sampled), 4)]
            assert [sequence.targets.tolist() for sequence in group] in shortest
    assert all(len(prompt_of(sequence)) > 1 for step in ran.steps[1:] for sequence in step)
    # Only a replayed group can have left the trust region, since each batch is used once.
    assert any(entry["mask_ratio/overall_mean"] for entry in ran.logs)
    assert not any(entry["mask_ratio/overall_mean"] for entry in ran.logs if not entry["replay/frac_replaced"])


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("RLOO", {}),
        ("DPPO", {"num_iterations": 2}),
        ("GFPO", {"num_remains_in_group": 3, "group_filter": "reward_per_token"}),
        ("GRPOWithReplayBuffer", {}),
        ("GRPO", {"advantage_estimator": "maxrl", "dynamic_sampling_type": "replace"}),
        ("GRPO", {"advantage_estimator": "reinforce++", "num_generations": 1, "per_device_train_batch_size": 6}),
        ("GRPO", {"advantage_estimator": "gae", "lambd": 0.9}),
    ],
    ids=str,
)
def test_the_reward_rises(method, options, folder):
    def high_digits(completions, **_):
        return [sum(digit > "6" for digit in text) / 4 for text in completions]

    options = {"optim": "adamw_torch", "learning_rate": 5e-3, "max_steps": 20, "max_completion_length": 4} | options
    logs = run(folder, high_digits, method, **{"per_device_train_batch_size": 24} | options).logs
    rewards = [entry["reward"] for entry in logs if "reward" in entry]
    assert np.mean(rewards[-3:]) > np.mean(rewards[:3]) + 0.25


@pytest.mark.parametrize(
    ("config", "options", "said"),
    [
        (GRPOConfig, {"num_generations": 1}, "2 or more"),
        (GRPOConfig, {"num_remains_in_group": 8}, "would keep all"),
        (GFPOConfig, {"num_remains_in_group": 1}, "2 or more"),
        (GRPOConfig, {"group_filter": "shortest"}, "without num_remains_in_group"),
        (GRPOConfig, {"loss_type": "sapo", "policy_loss_type": "gspo"}, "overrides loss_type"),
        (GRPOConfig, {"loss_type": "grpo", "loss_reduction": "prompt_mean"}, "overrides loss_type"),
        (GRPOConfig, {"loss_type": "cispo", "epsilon": 0.1}, "epsilon has no effect"),
        (GRPOConfig, {"loss_type": "vespo", "importance_sampling_level": "sequence"}, "choice of ratios"),
        (GRPOConfig, {"loss_reduction": "seq_mean_token_sum_norm", "max_completion_length": None}, "a number"),
        (GRPOConfig, {"divergence_type": "topk_kl"}, "dppo"),
        (GRPOConfig, {"use_kl_in_reward": True}, "beta above 0"),
        (GRPOConfig, {"sync_ref_model": True}, "beta above 0"),
        (GRPOConfig, {"beta": 0.1, "kl_ctrl_type": "adaptive"}, "use_kl_in_reward"),
        (GRPOConfig, {"gamma": 0.9}, "gae"),
        (GRPOConfig, {"advantage_estimator": "rloo", "scale_rewards": "batch"}, "scale_rewards has no effect"),
        (GRPOConfig, {"advantage_estimator": "maxrl", "beta": 1, "use_kl_in_reward": True}, "0 or more"),
        (GRPOConfig, {"advantage_estimator": "gae", "num_generations": 1, "replay_buffer_size": 2}, "2 or more"),
        (GRPOConfig, {"use_adaptive_entropy": True, "entropy_coef_min": 2.0}, "Swap"),
        (GRPOConfig, {"cast_lm_head_to_fp32": True}, "bf16=False"),
        (DPPOConfig, {"delta": 2.0}, "delta has no effect"),
        (DPPOConfig, {"policy_loss_type": None}, "GRPOTrainer"),
        (DPPOConfig, {"divergence_topk": 5}, "topk_tv"),
        (RLOOConfig, {"reward_clip_range": (1, 0)}, "the lower first"),
    ],
)
def test_a_config_that_would_mislead_is_refused(config, options, said):
    with pytest.raises(InputError, match=said):
        config(**options)


@pytest.mark.parametrize(
    ("options", "function", "said"),
    [
        ({"num_remains_in_group": 2}, None, "needs a filter.*shortest or reward_per_token"),
        ({}, max, "with num_remains_in_group set"),
        ({"num_remains_in_group": 2, "group_filter": "shortest"}, max, "no group_filter"),
    ],
)
def test_gfpo_needs_one_filter_and_says_so_before_loading(options, function, said):
    with pytest.raises(InputError, match=said):
        burnish.GFPOTrainer("absent/model", varied, GFPOConfig(**options), group_filter_func=function)


def test_the_remedy_for_a_float32_head_works():
    assert GRPOConfig(cast_lm_head_to_fp32=True, bf16=False).cast_lm_head_to_fp32


def test_reinforce_on_one_completion_says_that_nothing_is_learned(folder, caplog):
    ran = run(folder, advantage_estimator="reinforce++", num_generations=1, per_device_train_batch_size=1)
    assert not ran.update.any() and "Nothing is being learned" in caplog.text


def test_a_setting_that_trls_recipes_leave_unused_only_warns(caplog):
    GRPOConfig(sapo_temperature_pos=2.0)
    assert "sapo_temperature_pos has no effect without the sapo loss" in caplog.text
