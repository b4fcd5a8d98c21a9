"""For every honoured option: a run in which it matters, a second value, and what that value must change.

`vary(SFT(packing=True), packing_strategy="wrapped")` says that packed SFT ends with other weights under that strategy.
Each keyword is a case of its own. A second argument says what to compare, if not the weights.

Only whether an option has an effect is tested here. Each method's own tests check that the effect is the right one.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

import agents
import pictured
from algorithms.test_every_method import ANSWERED, ASKED, HINTED
from hub_stand_in import READ_TOKEN
from options import observations as see
from options.setups import (
    ASYNC_GRPO,
    CACHED,
    CPO,
    DISTILLATION,
    DPO,
    GKD,
    GRPO,
    KTO,
    ONLINE_DPO,
    ORPO,
    OUTPUT,
    PPO,
    REWARD,
    RLOO,
    SDFT,
    SDPO,
    SFT,
    SSD,
    Setup,
    first_token,
    flat_in_odd_rows,
    token_sum,
    written,
)
from peft import LoraConfig
from trl_surface import PATHS

from burnish.data.collators import DataCollatorForLanguageModeling


@dataclass(frozen=True)
class Case:
    setup: Setup
    observe: Callable
    option: str
    value: object


def vary(setup, observe=see.weights, /, **values):
    return [Case(setup, observe, option, value) for option, value in values.items()]


async def wait():
    await asyncio.sleep(0.05)
    return "a long result"


class SlowEnvironment:
    async def reset(self, **_):
        await asyncio.sleep(0.05)


TEXTS = [{"text": "text " * (1 + row % 3), "title": f"title {row}"} for row in range(4)]
CONVERSATIONS = [{"messages": row["prompt"] + row["completion"]} for row in ANSWERED]
PICTURES = [{"messages": pictured.says(pictured.noise(0)) + pictured.answer("Noise.")}]

ADAM = {"optim": "adamw_torch", "learning_rate": 1e-3, "max_steps": 2}
DROPOUT = {"model_init_kwargs": {"attention_dropout": 0.5}}
EVALUATED = {"eval_dataset": ANSWERED[:4], "eval_strategy": "steps", "eval_steps": 1, "max_steps": 2}
SAVED = {"save_strategy": "steps", "save_steps": 1, "max_steps": 2}
ONE_EPOCH = {"max_steps": -1, "num_train_epochs": 1}
UNEVEN_EPOCH = ONE_EPOCH | {"per_device_train_batch_size": 8}  # of 12 rows
SERVED = {"use_vllm": True, "vllm_mode": "server"}
WRITTEN = {"rollout_func": written, "max_completion_length": 24}
REUSED = WRITTEN | {"num_iterations": 2, "max_steps": 2}  # in the second step, the ratio is no longer 1
TWO_REWARDS = {"reward_funcs": [token_sum, first_token]}
FLAT_GROUPS = WRITTEN | {"reward_funcs": flat_in_odd_rows, "shuffle_dataset": False}
SYNCED = {"sync_ref_model": True, "ref_model_sync_steps": 1, "max_steps": 2}

# One code path reads each of the options in these three lists, so one method stands for all that honour it.

TRAINING = [
    # Steps and the optimizer
    *vary(SFT, max_steps=2, seed=1),
    *vary(SFT(**DROPOUT, data_seed=0), seed=1),
    *vary(SFT(**ONE_EPOCH), num_train_epochs=0.5),
    *vary(SFT, learning_rate=0.1, weight_decay=0.5, max_grad_norm=0.1, optim="adamw_torch"),
    *vary(SFT(**ADAM), adam_beta1=0.5, adam_beta2=0.5, adam_epsilon=0.01),
    *vary(SFT(max_steps=2), lr_scheduler_type="linear", optim_args="momentum=0.9"),
    *vary(SFT(lr_scheduler_type="polynomial", max_steps=2), warmup_steps=1, lr_scheduler_kwargs={"power": 3}),
    # The model and its rows
    *vary(SFT, model_init_kwargs={"rms_norm_eps": 0.1}, chat_template_path="template.jinja"),
    *vary(SFT(chat_template_path="template.jinja"), chat_template_kwargs={"colon": "="}),
    *vary(SFT(train_dataset=TEXTS), eos_token="<|im_start|>"),
    *vary(SFT(model="experts"), router_aux_loss_coef=5.0),
    *vary(SFT(model="vision", train_dataset=PICTURES), processor_kwargs={"do_image_splitting": False}),
    *vary(SFT(model="vision"), see.images_behind_urls, fetch_urls=True),
    *vary(SFT(train_dataset=[*TEXTS, {"text": None}]), see.refusal("row 4"), drop_bad_rows=True),
    *vary(SFT, see.rows_formatted_by_workers, dataset_num_proc=2),
    # Hardware. Without a GPU, torch_compile, use_cpu, tf32 and full_determinism can be followed only part of the way.
    *vary(SFT, bf16=True, fp16=True),
    *vary(SFT, see.forward_passes, layout="rows", micro_batch_tokens=48),
    *vary(SFT, see.forward_passes, activation_checkpointing=True, gradient_checkpointing=True),
    *vary(SFT(bf16=True), see.offloading, activation_offloading=True, optimizer_offloading=True),
    *vary(SFT, see.calls_of_compiled_functions, torch_compile=True),
    *vary(SFT, see.notice_of_an_unused_device, use_cpu=False),
    *vary(SFT, see.torchs_fp32_precision, tf32=True),
    *vary(SFT, see.torchs_deterministic_mode, full_determinism=True),
    *vary(
        SFT,
        see.on_two_ranks(see.shards),
        fsdp="full_shard",
        tensor_parallel_size=2,
        parallelism_config={"dp_shard_size": 2},
        deepspeed={"zero_optimization": {"stage": 3}},
    ),
    *vary(SFT(fsdp="full_shard"), see.on_two_ranks(see.shards), fsdp_config={"replicas": 2}),
    *vary(SFT, see.on_two_ranks(see.logs), accelerator_config={"split_batches": True}),
    # Logs
    *vary(SFT(max_steps=2), see.logs, logging_strategy="no", logging_steps=2, include_num_input_tokens_seen="all"),
    *vary(SFT(max_steps=2, logging_steps=2), see.logs, logging_first_step=True),
    *vary(SFT(max_steps=2, logging_strategy="no"), see.printed(r"1/2"), disable_tqdm=False),
    *vary(SFT, see.levels_of_notices, log_level="error"),
    *vary(SFT, see.recorded_name, run_name="another"),
    *vary(SFT(trackio_static_space_id=False), see.trackio_calls, report_to="trackio"),
    *vary(
        SFT(report_to="trackio", trackio_static_space_id="me/static"),
        see.trackio_calls,
        run_name="another",
        project="another",
        trackio_space_id="me/another",
        trackio_bucket_id="me/another",
        trackio_static_space_id="me/another",
    ),
    # Evaluation
    *vary(SFT(**EVALUATED), see.logs, eval_strategy="no", eval_steps=2, eval_delay=2, eval_on_start=True),
    *vary(
        SFT(eval_dataset=ANSWERED[:4], per_device_eval_batch_size=2),
        see.compute_metrics_calls,
        prediction_loss_only=True,
        batch_eval_metrics=True,
        eval_do_concat_batches=False,
        include_for_metrics=["inputs"],
    ),
    *vary(
        SFT(eval_dataset=ANSWERED[:4], batch_eval_metrics=True), see.compute_metrics_calls, per_device_eval_batch_size=2
    ),
    # Checkpoints. By the lowest count of tokens, the first step is the best.
    *vary(SFT, see.saved_dtype, save_dtype="bfloat16"),
    *vary(SFT(**SAVED), see.files, save_strategy="no", save_steps=2, save_total_limit=1, save_only_model=True),
    *vary(SFT, see.files, output_dir=str(OUTPUT / "elsewhere")),
    *vary(
        SFT(
            **SAVED | EVALUATED,
            load_best_model_at_end=True,
            metric_for_best_model="num_tokens",
            greater_is_better=False,
        ),
        load_best_model_at_end=False,
        metric_for_best_model="loss",
        greater_is_better=True,
    ),
    *vary(SFT, see.steps_of_a_second_run, resume_from_checkpoint="true"),
    *vary(SFT(resume_from_checkpoint="true"), see.steps_of_a_second_run, restore_callback_states_from_checkpoint=True),
    # The hub
    *vary(
        SFT(**SAVED, push_to_hub=True),
        see.hub_contents,
        push_to_hub=False,
        hub_model_id="org/another",
        hub_revision="another",
        hub_private_repo=True,
        hub_strategy="end",
        hub_always_push=True,
    ),
    *vary(SFT(push_to_hub=True), see.hubs_refusal, hub_token=READ_TOKEN),
]

SAMPLING = [
    *vary(GRPO, see.samples, top_k=3, top_p=0.3, min_p=0.5, repetition_penalty=50.0),
    *vary(GRPO(data_seed=0), see.samples, seed=1),
    *vary(GRPO(**EVALUATED | {"eval_dataset": ASKED[:2], "max_steps": 1}), see.samples, num_generations_eval=3),
    *vary(GRPO, see.files, log_completions=True),
    *vary(
        GRPO(log_completions=True),
        see.printed(r"\d of \d completions"),
        log_completions=False,
        log_unique_prompts=True,
        num_completions_to_print=1,
    ),
    # Tools and environments
    *vary(
        GRPO(model="agent", tools=[agents.tool(wait)], max_turns=3, max_completion_length=400),
        see.tool_episodes,
        max_turns=2,
        max_tool_calling_iterations=1,
        max_tool_result_length=4,
        tool_timeout=0.001,
    ),
    *vary(GRPO(model="agent", environment_factory=SlowEnvironment), see.refusal("took over"), environment_timeout=0.01),
    # vLLM servers
    *vary(GRPO(**SERVED), see.server_routes, use_vllm=False, vllm_mode="colocate"),
    *vary(GRPO(**SERVED, peft_config=LoraConfig(r=2)), see.server_routes, vllm_weight_transfer="merged"),
    *vary(GRPO(**SERVED), see.folders_of_served_weights, vllm_weights_dir=str(OUTPUT / "shared")),
    *vary(
        GRPO(**SERVED, vllm_server_timeout=0.1),
        see.with_server(see.refusal(r"usable for \S+ s"), is_frozen=True),
        vllm_server_timeout=0.2,
    ),
]

IMPORTANCE_SAMPLING = [
    *vary(
        GRPO(**SERVED, vllm_importance_sampling_mode="token_mask"),
        see.with_server(see.weights, noise=0.02),
        vllm_importance_sampling_correction=False,
        vllm_importance_sampling_mode="sequence_mask",
        vllm_importance_sampling_clip_min=1.0,
        vllm_importance_sampling_clip_max=1.0,
        vllm_importance_sampling_cap=1.0,
    ),
    *vary(
        GRPO(**WRITTEN),
        tis_ratio_type="token",
        sequence_mask_metric="geometric",
        outlier_token_is_threshold_low=0.8,
        outlier_token_is_threshold_high=1.2,
        token_mask_is_threshold_low=0.9,
        token_mask_is_threshold_high=1.1,
    ),
    *vary(GRPO(**WRITTEN, tis_ratio_type="token"), token_tis_ratio_clip_high=1.0),
    *vary(GRPO(**WRITTEN, tis_ratio_type="sequence"), sequence_tis_ratio_clip_high=0.5),
    *vary(
        GRPO(**WRITTEN, sequence_mask_metric="geometric", geo_mask_low=0.1, geo_mask_high=10.0),
        geo_mask_low=1.0,
        geo_mask_high=1.0,
    ),
    *vary(
        GRPO(**WRITTEN, sequence_mask_metric="product", product_mask_low=0.1, product_mask_high=10.0),
        product_mask_low=1.0,
        product_mask_high=1.0,
    ),
    # Each method must hand the correction to its own loss.
    *vary(RLOO(**WRITTEN), tis_ratio_type="token"),
    *vary(PPO(rollout_func=written), tis_ratio_type="token"),
]

SHARED = [*TRAINING, *SAMPLING, *IMPORTANCE_SAMPLING]

# From here on, a case speaks only for its own method.


def batch_cases(setup):
    shuffled = setup(train_sampling_strategy="random", max_steps=1)
    return [
        *vary(shuffled, per_device_train_batch_size=6, gradient_accumulation_steps=2),
        *vary(shuffled, data_seed=1, train_sampling_strategy="sequential"),
    ]


def epoch_cases(setup):
    return [*batch_cases(setup), *vary(setup(**UNEVEN_EPOCH), dataloader_drop_last=True)]


def generation_cases(setup):
    return [
        *batch_cases(setup),
        *vary(setup, num_generations=4, shuffle_dataset=False),
        *vary(setup(max_steps=2), generation_batch_size=8, steps_per_generation=2),
    ]


def reference_cases(setup):
    """`setup` has a reference, and takes two steps."""
    return vary(setup(**SYNCED), sync_ref_model=False, ref_model_sync_steps=2, ref_model_mixup_alpha=0.1)


def teacher_cases(setup):
    return [
        *vary(setup, teacher_model_name_or_path="other", teacher_model_init_kwargs={"rms_norm_eps": 0.1}, beta=0.2),
        *vary(
            setup(teacher_model_name_or_path="org/teacher", teacher_model_init_kwargs=CACHED),
            teacher_model_revision="newer",
        ),
    ]


def sampling_cases(setup, observe=see.weights):
    return [
        *vary(setup, observe, temperature=2.0, generation_kwargs={"max_new_tokens": 2}),
        *vary(setup(max_steps=2), max_staleness=1),
    ]


def critic_cases(setup):
    """The critic has an optimizer and a schedule of its own."""
    return [
        *vary(setup, critic_model_name_or_path="other-scorer", gamma=0.5),
        *vary(setup, see.critic, critic_learning_rate=0.1, learning_rate=0.1, weight_decay=0.5, max_grad_norm=0.01),
        *vary(setup(max_steps=2), see.critic, lr_scheduler_type="linear"),
    ]


def self_distillation_cases(setup):
    compared = setup(distillation_mode="topk_logits", distillation_topk=4, distillation_alpha=0.5)
    averaged = setup(teacher_model_kind="ema", teacher_update_rate=0.5, max_steps=2)
    return [
        *sampling_cases(setup),
        *generation_cases(setup),
        *vary(setup(max_steps=2), num_iterations=2),
        *vary(setup, max_completion_length=2),
        *vary(setup(**WRITTEN), temperature=2.0),  # which is in the loss too
        *vary(compared, distillation_topk=8, distillation_alpha=0.9, distillation_add_tail=True),
        *vary(setup(distillation_mode="full_logits", distillation_alpha=1.0), distillation_mode="sampled_token"),
        *vary(setup(**REUSED), distillation_is_clip=0.5),
        *vary(averaged, teacher_update_rate=0.1, teacher_sync_steps=2),
        *vary(setup(teacher_model_kind="base", max_steps=2), teacher_model_kind="live"),
        *vary(setup(teacher_model_kind="base", max_steps=2), teacher_model_kind="ema"),
        *vary(setup, see.notice("more than max_prompt_length"), max_prompt_length=8),
    ]


def trains_by_columns(rows):
    """A collator that trains the prompts too, if it is given more than the tokens and the labels."""
    rows = [{"input_ids": row["input_ids"]} if len(row) > 2 else row for row in rows]
    return DataCollatorForLanguageModeling(0)(rows)


SFT_CASES = [
    *epoch_cases(SFT),
    *vary(SFT, loss_type="dft", completion_only_loss=False, max_length=40),
    *vary(SFT, label_smoothing_factor=0.2, neftune_noise_alpha=5.0),
    *vary(SFT(data_collator=trains_by_columns), remove_unused_columns=False),
    *vary(SFT(train_sampling_strategy="sequential"), shuffle_dataset=True),
    *vary(SFT(train_dataset=CONVERSATIONS), assistant_only_loss=True),
    *vary(SFT(train_dataset=TEXTS, max_length=8), dataset_text_field="title", truncation_mode="keep_end"),
    *vary(
        SFT(train_dataset=[{"input_ids": [5, 6, 7, 8]}], max_length=3), dataset_kwargs={"skip_prepare_dataset": True}
    ),
    *vary(SFT(packing=True, max_length=100), packing=False, packing_strategy="wrapped"),
    *vary(SFT(**EVALUATED, packing=True, packing_strategy="wrapped", max_length=40), see.logs, eval_packing=False),
]

DPO_CASES = [
    *epoch_cases(DPO),
    *reference_cases(DPO),
    *vary(DPO, beta=0.5, loss_type=["ipo"], loss_weights=[2.0], ld_alpha=0.1, use_weighting=True, max_length=40),
    *vary(DPO, f_divergence_type="forward_kl"),
    *vary(DPO(f_divergence_type="alpha_divergence"), f_alpha_divergence_coef=0.9),
    *vary(DPO(loss_type=["robust"]), label_smoothing=0.3),
    *vary(DPO(loss_type=["discopop"]), discopop_tau=1.0),
    *vary(DPO(max_length=40), truncation_mode="keep_end"),
    *vary(DPO(**DROPOUT), disable_dropout=False),
    *vary(DPO, see.forward_passes, precompute_ref_log_probs=True),
]

ORPO_CASES = [
    *epoch_cases(ORPO),
    *vary(ORPO, beta=0.5, max_length=40),
    *vary(ORPO(**DROPOUT), disable_dropout=False),
]

CPO_CASES = [
    *epoch_cases(CPO),
    *vary(CPO, beta=0.5, loss_type="ipo", cpo_alpha=0.5, label_smoothing=0.3, max_length=40),
    *vary(CPO(loss_type="simpo", beta=1.0), simpo_gamma=2.0, alpha=0.2),
    *vary(CPO(**DROPOUT), disable_dropout=False),
]

KTO_CASES = [
    *epoch_cases(KTO),
    *reference_cases(KTO(beta=1.0)),
    *vary(KTO, beta=0.5, desirable_weight=2.0, undesirable_weight=2.0, max_length=40),
    # The two losses differ only once the estimate of the KL is above 0.
    *vary(KTO(train_dataset=[row | {"label": True} for row in ANSWERED], beta=1.0), loss_type="apo_zero_unpaired"),
    *vary(KTO(**DROPOUT), disable_dropout=False),
    *vary(KTO, see.forward_passes, precompute_ref_log_probs=True),
]

REWARD_CASES = [
    *epoch_cases(REWARD),
    *vary(REWARD, center_rewards_coefficient=1.0, max_length=46),
    *vary(REWARD(**DROPOUT), disable_dropout=False),
    *vary(REWARD, see.saved_pad_token, pad_token="<|im_start|>"),
]

_GRPO, _REUSED_GRPO = GRPO(**WRITTEN), GRPO(**REUSED)
_WITH_KL = _GRPO(beta=0.5, max_steps=2)
_KL_IN_REWARD = _GRPO(beta=0.5, use_kl_in_reward=True, kl_estimator_type="abs", scale_rewards="none", max_steps=2)
_ADAPTIVE_ENTROPY = _GRPO(use_adaptive_entropy=True, entropy_coef=0.5, entropy_target=10.0, max_steps=2)
_GAE = _GRPO(advantage_estimator="gae", critic_model_name_or_path="scorer", learning_rate=0.01)
GRPO_CASES = [
    *generation_cases(GRPO),
    *vary(GRPO(max_steps=2), num_iterations=2),
    *sampling_cases(GRPO, see.samples),
    *vary(GRPO, see.samples, max_completion_length=2),
    # The policy term
    *vary(_GRPO, temperature=2.0, loss_type="grpo", loss_reduction="sequence_mean", policy_loss_type="cross_entropy"),
    *vary(_GRPO, mask_truncated_completions=True, top_entropy_quantile=0.5),
    *vary(_GRPO(loss_type="dr_grpo"), max_completion_length=48),
    *vary(
        _REUSED_GRPO(epsilon_high=0.2), epsilon=10.0, epsilon_high=10.0, delta=0.5, importance_sampling_level="sequence"
    ),
    *vary(_REUSED_GRPO(epsilon=10.0), off_policy_mask_threshold=0.0),
    *vary(_REUSED_GRPO(policy_loss_type="dual_clip"), clip_ratio_c=0.5),
    *vary(_REUSED_GRPO(loss_type="cispo"), cispo_eps_clip_low=0.0, cispo_anchor="rollout", epsilon_high=1.0),
    *vary(_REUSED_GRPO(loss_type="sapo"), sapo_temperature_pos=5.0, sapo_temperature_neg=5.0),
    *vary(
        _REUSED_GRPO(loss_type="vespo", learning_rate=0.005),
        vespo_k_pos=5.0,
        vespo_k_neg=5.0,
        vespo_lambda_pos=0.5,
        vespo_lambda_neg=0.5,
    ),
    *vary(
        _REUSED_GRPO(policy_loss_type="dppo"),
        divergence_type="topk_tv",
        epsilon=0.0,
        epsilon_high=0.0,
        clip_ratio_c=1.0,
    ),
    *vary(_REUSED_GRPO(policy_loss_type="dppo", divergence_type="topk_tv", epsilon=0.05), divergence_topk=1),
    *vary(
        _GRPO(policy_loss_type="clip_cov", clip_cov_ratio=1.0, clip_cov_lb=-0.5, clip_cov_ub=0.5),
        clip_cov_ratio=0.1,
        clip_cov_lb=0.0,
        clip_cov_ub=0.0,
    ),
    *vary(_REUSED_GRPO(policy_loss_type="kl_cov"), kl_cov_frac=0.8, ppo_kl_coef=5.0),
    *vary(GRPO(bf16=True), see.refusal("cannot widen the output layer"), cast_lm_head_to_fp32=True),
    # KL and entropy
    *reference_cases(_WITH_KL),
    *vary(_WITH_KL, beta=0.1, kl_estimator_type="k1", use_bias_correction_kl=False, use_kl_in_reward=True),
    *vary(_KL_IN_REWARD, beta=0.1, kl_estimator_type="k2"),
    *vary(_KL_IN_REWARD(kl_ctrl_type="adaptive", kl_horizon=4, max_steps=3), kl_target=100.0, kl_horizon=1000),
    *vary(_KL_IN_REWARD, see.logs, kl_ctrl_type="adaptive"),
    *vary(_GRPO, entropy_coef=0.5),
    *vary(_GRPO(entropy_coef=0.5), use_adaptive_entropy=True),
    *vary(_ADAPTIVE_ENTROPY, entropy_coef=0.1, entropy_target=0.1, entropy_coef_delta=0.4, entropy_coef_max=0.1),
    *vary(_ADAPTIVE_ENTROPY(entropy_target=0.1, entropy_coef_delta=0.4), see.logs, entropy_coef_min=0.3),
    # Advantages
    *vary(_GRPO, advantage_estimator="rloo", scale_rewards="none", advantage_batch_normalize=True),
    *vary(
        _GRPO(**TWO_REWARDS, num_generations=4),
        reward_weights=[1.0, 5.0],
        multi_objective_aggregation="normalize_then_sum",
    ),
    *critic_cases(_GAE),
    *vary(_GAE, lambd=0.5),
    *vary(_GAE(**REUSED), see.critic, value_clip=0.001),
    # Which completions are trained on
    *vary(
        _GRPO(num_generations=4, num_remains_in_group=2, group_filter="shortest"),
        num_remains_in_group=3,
        group_filter="reward_per_token",
    ),
    *vary(GRPO(**FLAT_GROUPS), dynamic_sampling_type="filter", zero_variance_filter=True, replay_buffer_size=2),
    *vary(GRPO(**FLAT_GROUPS, dynamic_sampling_type="filter"), max_sample_batches=1),
    *vary(GRPO(**FLAT_GROUPS, dynamic_sampling_type="replace"), min_replace_ratio=0.9),
]

_RLOO = RLOO(**WRITTEN)
RLOO_CASES = [
    *generation_cases(RLOO),
    *vary(RLOO(max_steps=2), num_iterations=2),
    *sampling_cases(RLOO, see.samples),
    *vary(RLOO, max_completion_length=2),
    *vary(_RLOO, temperature=2.0, mask_truncated_completions=True),
    *vary(_RLOO, normalize_advantages=True, reward_clip_range=[0.5, 1.0]),
    *vary(_RLOO(**TWO_REWARDS), reward_weights=[1.0, 5.0]),
    *vary(_RLOO(max_steps=2), beta=0.5),
    *vary(RLOO(**REUSED, epsilon_high=0.2, learning_rate=0.002), epsilon=1000.0, epsilon_high=1000.0),
    *reference_cases(_RLOO(beta=0.5)),
]

_PPO = PPO(rollout_func=written, critic_model_name_or_path="scorer", learning_rate=0.01)
_REUSED_PPO = _PPO(num_ppo_epochs=2, max_steps=2)
_ASYNC_CLIPPED = ASYNC_GRPO(**WRITTEN, score_centering=False)
_ASYNC_SERVED = ASYNC_GRPO(use_vllm=True, vllm_importance_sampling_clip_min=0.9)
ASYNC_GRPO_CASES = [
    *generation_cases(ASYNC_GRPO),
    *sampling_cases(ASYNC_GRPO(score_centering=False), see.samples),
    *vary(ASYNC_GRPO(max_steps=2), num_iterations=2),
    *vary(ASYNC_GRPO, max_completion_length=2, dtype="bfloat16"),
    *vary(ASYNC_GRPO(**TWO_REWARDS, num_generations=4), reward_weights=[1.0, 0.1]),
    *vary(_ASYNC_CLIPPED, epsilon=0.05, epsilon_high=0.05),
    *vary(_ASYNC_CLIPPED, vllm_importance_sampling_clip_min=0.9, vllm_importance_sampling_clip_max=1.1),
    *vary(_ASYNC_SERVED, see.with_server(see.weights, noise=0.2), score_centering=False, num_sampler_logprobs=2),
]

PPO_CASES = [
    *generation_cases(PPO),
    *sampling_cases(PPO, see.samples),
    *critic_cases(_PPO),
    *vary(PPO(response_length=53), see.samples, response_length=2, max_completion_length=2),
    *vary(PPO(temperature=100.0, response_length=100, per_device_train_batch_size=12), see.samples, stop_token_id=50),
    *vary(PPO(**ONE_EPOCH), see.samples, total_episodes=4),
    *vary(PPO(model=None, sft_model_path="model"), sft_model_path="other"),
    *vary(PPO(reward_funcs=None, reward_model_path="scorer"), reward_model_path="other-scorer"),
    *vary(_PPO, temperature=2.0, lam=0.1, whiten_rewards=True, missing_eos_penalty=1.0, num_mini_batches=2),
    *vary(_PPO(**TWO_REWARDS), reward_weights=[1.0, 5.0]),
    *vary(_PPO(kl_coef=2.0, max_steps=2), kl_coef=0.1, kl_estimator="abs"),
    *vary(_REUSED_PPO, cliprange=0.001, num_ppo_epochs=1),
    *vary(_REUSED_PPO, see.critic, cliprange_value=0.001, vf_coef=1.0),
]

ONLINE_DPO_CASES = [
    *epoch_cases(ONLINE_DPO),
    *sampling_cases(ONLINE_DPO, see.samples),
    *vary(ONLINE_DPO(max_new_tokens=64), see.samples, max_new_tokens=2, max_completion_length=2),
    *vary(ONLINE_DPO, beta=[0.5], loss_type="ipo", max_length=20),
    *vary(ONLINE_DPO(**DROPOUT), disable_dropout=False),
    *vary(ONLINE_DPO(**TWO_REWARDS), reward_weights=[1.0, -5.0]),
    *vary(ONLINE_DPO(rollout_func=written), missing_eos_penalty=10.0),
    *vary(ONLINE_DPO(reward_funcs=None, reward_model_path="scorer", max_steps=3), reward_model_path="other-scorer"),
]

DISTILLATION_CASES = [
    *batch_cases(DISTILLATION),
    *sampling_cases(DISTILLATION),
    *teacher_cases(DISTILLATION),
    *vary(DISTILLATION, max_completion_length=2, shuffle_dataset=False),
    *vary(DISTILLATION(**WRITTEN), temperature=2.0),
]

GKD_CASES = [
    *epoch_cases(GKD),
    *sampling_cases(GKD),
    *teacher_cases(GKD),
    *vary(GKD, lmbda=0.0, max_new_tokens=2),
    *vary(GKD(lmbda=0.0), seq_kd=True, max_length=40),
    *vary(GKD(lmbda=0.0, max_length=40), truncation_mode="keep_end"),
    *vary(GKD(train_sampling_strategy="sequential"), shuffle_dataset=True),
    *vary(GKD(**DROPOUT), disable_dropout=False),
]

SDFT_CASES = [
    *self_distillation_cases(SDFT),
    *vary(SDFT, teacher_prompt_template="{privileged_context}", generate_from_teacher=True, num_loss_tokens_to_skip=2),
]

_SDPO = SDPO(**WRITTEN)
_WITH_FEEDBACK = _SDPO(train_dataset=HINTED, include_environment_feedback=True)
_CLIPPED_SDPO = _SDPO(distillation_weight=0.5)
SDPO_CASES = [
    *self_distillation_cases(SDPO),
    *vary(
        _SDPO,
        distillation_weight=0.5,
        success_reward_threshold=1.0,
        mask_truncated_completions=True,
        reprompt_template="{solution}{prompt}",
        solution_template="{successful_previous_attempt}",
        dont_reprompt_on_self_success=False,
        remove_thinking_from_demonstration=True,
        max_reprompt_len=8,
    ),
    *vary(
        _WITH_FEEDBACK,
        include_environment_feedback=False,
        use_successful_as_teacher=False,
        feedback_template="{feedback_raw}",
        environment_feedback_only_without_solution=True,
    ),
    *vary(SDPO(success_reward_threshold=9.0), see.notice("Nothing is being"), diagnostics_warning_interval=0),
    *vary(_CLIPPED_SDPO, loss_type="grpo", scale_rewards="none"),
    *vary(_CLIPPED_SDPO(**TWO_REWARDS, num_generations=4), reward_weights=[1.0, 5.0]),
    *vary(_CLIPPED_SDPO(**REUSED), epsilon=0.01, epsilon_high=0.01, importance_sampling_level="sequence", beta=0.5),
    *reference_cases(_CLIPPED_SDPO(beta=0.5)),
]

_LIVE_SSD = SSD(sample_from_live_model=True)
SSD_CASES = [
    *generation_cases(_LIVE_SSD),
    *vary(SSD(max_steps=2), num_iterations=2),
    *sampling_cases(_LIVE_SSD),
    *vary(SSD, max_completion_length=2, top_k=3, top_p=0.3),
    *vary(SSD(**WRITTEN), filter_empty=True),
    *vary(SSD(max_steps=2), sample_from_live_model=True),
    *vary(SSD, see.notice("more than max_prompt_length"), max_prompt_length=8),
]

PER_METHOD = [
    *SFT_CASES,
    *DPO_CASES,
    *ORPO_CASES,
    *CPO_CASES,
    *KTO_CASES,
    *REWARD_CASES,
    *GRPO_CASES,
    *RLOO_CASES,
    *ASYNC_GRPO_CASES,
    *PPO_CASES,
    *ONLINE_DPO_CASES,
    *DISTILLATION_CASES,
    *GKD_CASES,
    *SDFT_CASES,
    *SDPO_CASES,
    *SSD_CASES,
]

# These methods are GRPO with other defaults.
GRPO_VARIANTS = ("DPPO", "GFPO", "GRPOWithReplayBuffer")

# Shared options that need more than a case, each with the test that fails if it is ignored.
_MEGATRON = "megatron/check_command.py::test_the_command_trains_as_the_torch_learner_does"
_ADDRESS = "options/check_effects.py::test_a_run_finds_its_server_at_the_address_given"
TESTED_ELSEWHERE = {
    "learner_backend": _MEGATRON,
    "pipeline_parallel_size": _MEGATRON,
    "trust_remote_code": "trainers/test_tokenizer_pitfalls.py::test_a_custom_tokenizer_needs_consent_and_warns_once",
    "vllm_server_base_url": _ADDRESS,
    "vllm_server_host": _ADDRESS,
    "vllm_server_port": _ADDRESS,
}

# These options are refused, except at values that all mean what the default means. So they have no second value.
ONE_MEANING = {
    "torch_compile_backend": list(PATHS),
    "loss_type": ["GKD"],
    "completion_only_loss": ["GKD"],
    "world_size": ["PPO"],
}
