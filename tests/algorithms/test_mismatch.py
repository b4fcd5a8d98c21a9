"""Stale samples, and samplers that disagree with the learner: each gradient is the importance-weighted one."""

import numpy as np
import pytest
import torch
from corrected import assert_weighed, between, last_step, twin, unclipped
from plain import distance, sampler_of
from resuming import Runs

import burnish
from burnish import InputError, SamplingParams
from burnish.objectives.mismatch import Bounds, Correction

SHORT = {"max_steps": 2, "logging_steps": 1, "save_steps": 0, "per_device_train_batch_size": 8}
STALE = SHORT | {"max_staleness": 1}
PLAIN = {"beta": 0.0, "entropy_coef": 0.0}
SERVERS = {"use_vllm": True, "vllm_mode": "server"}  # for configs alone: nothing connects


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("mismatch"))


def geometric(s):
    return s.ratio.log().mean().exp()


def sapo(s):
    gate = (torch.where(s.advantages > 0, 1.0, 1.05) * (s.ratio - 1)).sigmoid()
    return 4 * gate * (1 - gate) * s.ratio


def vespo(s):
    w = s.ratio.prod()
    return w**2 * (3 * (1 - w)).exp() if s.advantages >= 0 else w**3 * (2 * (1 - w)).exp()


def dppo(s):
    moved = s.now.exp() - s.sampler_logprobs.exp()
    return s.ratio * (moved * s.advantages.sign() <= 0.001)


def misreporting(scale):
    """A rollout_func whose logprobs are off by about this much."""

    def rollouts(prompts, trainer):
        asked, random = [trainer.chat.prompt(prompt).tokens for prompt in prompts], np.random.default_rng(0)
        written = [group[0] for group in sampler_of(trainer).generate(asked, SamplingParams(max_tokens=6), 1)]
        logprobs = [turn.logprobs + random.normal(0, scale, len(turn.tokens)) for turn in written]
        return {"prompt_ids": asked, "completion_ids": [turn.tokens for turn in written], "logprobs": logprobs}

    return rollouts


def silent(prompts, trainer):
    return misreporting(0)(prompts, trainer) | {"logprobs": None}


@pytest.mark.parametrize(
    ("options", "weight"),
    [
        ({"policy_loss_type": "importance_sampling", "temperature": 0.7}, lambda s: s.ratio),
        ({"epsilon": 0.01, "token_tis_ratio_clip_high": 1.2}, lambda s: s.ratio.clamp(max=1.2)),
        ({"importance_sampling_level": "sequence", "epsilon": 3e-4}, lambda s: geometric(s).clamp(max=2)),
        ({"policy_loss_type": "gspo", "token_tis_ratio_clip_high": 1.01}, lambda s: geometric(s).clamp(max=1.01)),
        ({"policy_loss_type": "clip_cov", "clip_cov_lb": 90, "clip_cov_ub": 99}, lambda s: s.ratio.clamp(max=2)),
        ({"loss_type": "cispo", "epsilon_high": 1.05}, lambda s: s.ratio.clamp(max=1.05)),
        ({"loss_type": "sapo"}, sapo),
        ({"loss_type": "vespo"}, vespo),
        ({"policy_loss_type": "dppo", "epsilon": 0.001}, dppo),
        ({"policy_loss_type": "rollout_is"}, lambda s: s.ratio * between(s.ratio, 0.8, 1.2)),
        # The weight takes the place of the clipped ratio to the sampler, and a mask joins either.
        ({"tis_ratio_type": "token", "token_tis_ratio_clip_high": 1.1, "epsilon": 0}, lambda s: s.ratio.clamp(max=1.1)),
        ({"token_mask_is_threshold_low": 0.95}, lambda s: s.ratio.clamp(max=2) * (s.ratio >= 0.95)),
        ({"policy_loss_type": "dppo", "token_mask_is_threshold_high": 1}, lambda s: s.ratio * (s.ratio <= 1)),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_a_stale_sample_is_weighed_once_by_its_ratio_to_the_sampler(runs, options, weight):
    assert_weighed(last_step(runs("grpo", STALE | PLAIN | options)), weight)


def test_rloo_weighs_a_stale_completion_as_a_whole_and_ppo_each_token(runs):
    assert_weighed(last_step(runs("rloo", STALE)), lambda s: len(s.ratio) * geometric(s).clamp(max=2))
    exact = last_step(runs("rloo", STALE | {"tis_ratio_type": "sequence"}))
    assert_weighed(exact, lambda s: len(s.ratio) * s.ratio.prod().clamp(max=5))
    ppo = last_step(runs("ppo", STALE | {"num_ppo_epochs": 1}))
    assert_weighed(ppo, lambda s: s.ratio.clamp(max=2))


def test_the_kl_of_a_stale_sample_is_weighed_too(runs):
    trainer = runs("grpo", STALE | {"beta": 5.0, "entropy_coef": 0.0, "policy_loss_type": "importance_sampling"})
    step = last_step(trainer)

    def pull(s):
        reference = trainer.learner.forward([s.sequence], weights="reference")[0].logprobs
        return s.weights * s.ratio * (s.advantages - 5.0 * (s.now - reference))

    assert distance(step.gradient, twin(step, pull)) < 1e-4


@pytest.mark.parametrize("case", ["sdft", "sdpo"])
def test_self_distillation_weighs_a_stale_token_by_its_capped_ratio(runs, case):
    options = {"distillation_mode": "sampled_token", "distillation_alpha": 1.0, "distillation_is_clip": 1.1}
    step = last_step(runs(case, STALE | options))

    def pull(s):
        taught = s.distillation_weights * (s.teacher_logprobs - s.now) * s.ratio.clamp(max=1.1)
        return taught if case == "sdft" else (taught + s.weights * s.advantages * s.ratio.clamp(max=1.1)) / 2

    assert distance(step.gradient, twin(step, pull)) < 1e-4
    assert step.logs["staleness/max"] == 1


@pytest.mark.parametrize("options", [{"top_k": 3, "top_p": 0.8}, {"min_p": 0.2, "repetition_penalty": 1.5}], ids=str)
def test_filters_of_the_built_in_sampler_do_not_pass_for_staleness(runs, options):
    still = PLAIN | options | {"learning_rate": 0.0}
    prefetcher, plain = (last_step(runs("grpo", STALE | still | {"max_staleness": k})) for k in (1, 0))
    assert prefetcher.logs["sampling/sampling_logp_difference/max"] < 1e-5
    assert distance(prefetcher.gradient, plain.gradient) < 1e-5


@pytest.mark.parametrize(
    ("options", "weight"),
    [
        ({"tis_ratio_type": "sequence", "sequence_tis_ratio_clip_high": 1.2}, lambda s: s.ratio.prod().clamp(max=1.2)),
        ({"sequence_mask_metric": "geometric", "geo_mask_low": 0.9}, lambda s: between(geometric(s), 0.9, 1.01)),
        ({"sequence_mask_metric": "product"}, lambda s: between(s.ratio.prod(), 0.5, 2)),
        (
            {"outlier_token_is_threshold_low": 0.6, "outlier_token_is_threshold_high": 1.7},
            lambda s: between(s.ratio, 0.6, 1.7).all(),
        ),
        (
            {"tis_ratio_type": "token", "sequence_mask_metric": "product", "token_mask_is_threshold_low": 0.8},
            lambda s: s.ratio.clamp(max=2) * between(s.ratio.prod(), 0.5, 2) * (s.ratio >= 0.8),
        ),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_skyrls_weights_and_masks_need_no_further_pass(runs, options, weight):
    trainer = runs("grpo", SHORT | PLAIN | options | {"max_steps": 1}, rollout_func=misreporting(0.3))
    trainer.learner.forward = None
    assert_weighed(last_step(trainer), weight)


def test_a_reused_batch_keeps_the_weights_of_its_first_use(runs):
    options = SHORT | PLAIN | {"tis_ratio_type": "token", "num_iterations": 2, "epsilon": 0.1}
    step = last_step(runs("grpo", options, rollout_func=misreporting(0.5)))

    def weight(s):
        c = (s.old_logprobs - s.sampler_logprobs).exp()
        return c.clamp(max=2) * unclipped(s.ratio / c, s.advantages, 0.1)

    assert_weighed(step, weight)


def test_a_product_that_falls_to_nothing_is_told_of(runs, caplog):
    step = last_step(runs("rloo", SHORT | {"tis_ratio_type": "sequence"}, rollout_func=misreporting(0.1)))
    assert step.logs["sampling/frac_suppressed_tokens"] == 0 and "leaves little to train on" not in caplog.text

    def overconfident(prompts, trainer):
        found = misreporting(0)(prompts, trainer)
        return found | {"logprobs": [logprobs + 0.5 for logprobs in found["logprobs"]]}

    step = last_step(runs("rloo", SHORT | {"tis_ratio_type": "sequence"}, rollout_func=overconfident))
    assert step.logs["sampling/frac_modified_importance_sampling_ratio"] == 0
    assert "leaves little to train on" in caplog.text and "token_truncate" in caplog.text


@pytest.mark.parametrize(
    ("case", "options"), [("grpo", STALE), ("sdft", STALE), ("online_dpo", STALE), ("ppo", {"tis_ratio_type": "token"})]
)
def test_no_correction_goes_without_the_samplers_logprobs(runs, case, options):
    with pytest.raises(InputError, match=r"logprobs=None.*Return them"):
        runs(case, options, rollout_func=silent).train()


@pytest.mark.parametrize(
    ("method", "options", "words"),
    [
        ("GRPO", SERVERS | {"repetition_penalty": 1.1}, "repetition_penalty.*correction=False"),
        ("RLOO", SERVERS | {"generation_kwargs": {"top_p": 0.9}}, "top_p.*Set top_k"),
        ("PPO", SERVERS | {"min_p": 0.1, "max_staleness": 8}, "min_p.*Set top_k.*max_staleness=0"),
        ("DPPO", SERVERS | {"repetition_penalty": 1.1, "vllm_importance_sampling_correction": False}, "choose a loss"),
        ("DPPO", SERVERS | {"divergence_type": "topk_kl"}, "servers.*binary_tv"),
        ("DPPO", {"divergence_type": "topk_tv", "max_staleness": 1}, "stale.*binary_tv"),
        ("SDFT", SERVERS | {"top_k": 5, "max_staleness": 1}, "top_k.*max_staleness=0"),
        ("SDPO", SERVERS | {"repetition_penalty": 1.1, "max_staleness": 1}, "repetition_penalty.*max_staleness=0"),
        ("OnlineDPO", SERVERS | {"top_p": 0.9, "max_staleness": 1}, "top_p.*max_staleness=0"),
        ("Distillation", SERVERS | {"top_k": 5, "max_staleness": 1}, "top_k.*max_staleness=0"),
        ("GRPO", {"policy_loss_type": "cross_entropy", "max_staleness": 1}, "no ratio.*max_staleness=0"),
        ("GRPO", SERVERS | {"loss_type": "vespo"}, "token_truncate or token_mask"),
        ("GRPO", {"loss_type": "vespo", "tis_ratio_type": "sequence"}, 'tis_ratio_type="token"'),
        ("GRPO", SERVERS | {"vllm_importance_sampling_clip_min": 4}, "clip_min leaves no room"),
        ("GRPO", SERVERS | {"vllm_importance_sampling_cap": 2, "vllm_importance_sampling_clip_max": 4}, "only one"),
        ("GRPO", {"vllm_importance_sampling_mode": "token"}, "token_truncate"),
        ("DPPO", {"tis_ratio_type": "token"}, "tis_ratio_type has no effect"),
        ("GRPO", {"policy_loss_type": "cross_entropy", "sequence_mask_metric": "product"}, "has a ratio"),
        ("GRPO", {"geo_mask_low": 0.9}, "geo_mask_low has no effect"),
        ("RLOO", {"token_mask_is_threshold_low": 1.5}, "Put 1 between"),
    ],
)
def test_what_would_bias_the_gradient_or_do_nothing_is_refused(method, options, words):
    with pytest.raises(InputError, match=words):
        getattr(burnish, f"{method}Config")(**options)


def test_the_weight_of_a_stale_token_takes_the_place_of_trls(caplog):
    config = burnish.GRPOConfig(**SERVERS, max_staleness=1, vllm_importance_sampling_clip_max=5.0)
    assert config.make_loss().correction == Correction(Bounds("token", high=2.0))
    assert "vllm_importance_sampling_clip_max has no effect" in caplog.text


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_vllm": True, "vllm_mode": "colocate"},
        SERVERS | {"max_staleness": 1, "loss_type": "sapo"},
        SERVERS | {"policy_loss_type": "rollout_is"},
        SERVERS | {"vllm_importance_sampling_correction": False, "repetition_penalty": 1.1, "top_p": 0.5},
    ],
    ids=str,
)
def test_trls_correction_is_left_out_where_it_has_nothing_to_add_and_says_so(options, caplog):
    assert burnish.GRPOConfig(**options, vllm_importance_sampling_clip_max=2.0).make_loss().correction is None
    assert "vllm_importance_sampling_clip_max has no effect" in caplog.text
