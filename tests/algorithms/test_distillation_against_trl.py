"""TRL and burnish, given the same samples and plain SGD in fp32, distil the same update."""

import pytest
from taught import TEXTS, assert_same, save_model, update, user

pytestmark = pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")
LENGTHS = ["completions/mean_length", "completions/clipped_ratio"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("student"))


@pytest.fixture(scope="module")
def teachers(tmp_path_factory):
    return {
        "a": save_model(tmp_path_factory.mktemp("a"), "qwen3", hidden_size=16, seed=1),
        "b": save_model(tmp_path_factory.mktemp("b"), seed=2),
    }


def compare(method, model, rows, options, metrics, **arguments):
    theirs = "trl" if method == "Distillation" else f"trl.experimental.{method.lower()}"
    options = {"max_new_tokens" if method == "GKD" else "max_completion_length": 6} | options
    assert_same(*(update(module, method, model, rows, options, arguments) for module in ("burnish", theirs)), metrics)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"beta": 0.0, "temperature": 0.7},
        {"beta": 0.3, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 3},
    ],
    ids=str,
)
def test_distillation(options, model, teachers):
    metrics = [*LENGTHS, "num_tokens", *["entropy"] * ("gradient_accumulation_steps" not in options)]
    compare("Distillation", model, [{"prompt": user(t)} for t in TEXTS], options, metrics, teacher_model=teachers["a"])


def test_distillation_from_several_teachers(model, teachers):
    rows = [{"prompt": text, "teacher_id": "ab"[i % 3 == 0]} for i, text in enumerate(TEXTS)]
    metrics = [f"teacher/{name}/{kind}" for name in teachers for kind in ("jsd", "token_frac")]
    compare("Distillation", model, rows, {"per_device_train_batch_size": 8}, metrics, teacher_model=teachers)


@pytest.mark.parametrize(
    "options",
    [
        {"lmbda": 0.0, "per_device_train_batch_size": 3, "max_steps": 4},
        {"lmbda": 1.0, "beta": 0.2},
        {"lmbda": 0.0, "seq_kd": True},
    ],
    ids=str,
)
def test_gkd(options, model, teachers):
    history = [*user("Hi"), {"role": "assistant", "content": "Yes?"}]
    rows = [{"messages": [*history, *user(text), {"role": "assistant", "content": text[::-1]}]} for text in TEXTS]
    compare("GKD", model, rows, options, [], teacher_model=teachers["a"])


@pytest.mark.parametrize(
    ("chat", "options"),
    [
        (True, {"temperature": 0.7, "num_loss_tokens_to_skip": 2}),
        (False, {"distillation_topk": 5, "distillation_add_tail": True, "teacher_model_kind": "live"}),
        (True, {"distillation_mode": "full_logits", "distillation_alpha": 0.0, "generate_from_teacher": True}),
        (False, {"teacher_model_kind": "ema", "teacher_update_rate": 0.4, "teacher_sync_steps": 2, "max_steps": 5}),
        (
            True,
            {
                "distillation_mode": "sampled_token",
                "distillation_alpha": 1.0,
                "num_iterations": 3,
                "distillation_is_clip": 1.1,
            },
        ),
    ],
    ids=str,
)
def test_sdft(chat, options, model):
    rows = [
        {"prompt": user(text) if chat else text, "privileged_context": user(text) * 2 if chat else text[::-1]}
        for text in TEXTS
    ]
    metrics = [*LENGTHS, "self_distillation/distillation_loss", "sdft/distillation_loss"]
    compare("SDFT", model, rows, {"num_generations": 2} | options, metrics)


def uneven(completion_ids, **_):
    return [ids[0] % 4 / 3 for ids in completion_ids]


SDPO_METRICS = [
    "success_group_fraction",
    "success_sample_fraction",
    "reprompt_sample_fraction",
    "feedback_available_fraction",
    "feedback_used_fraction",
    "reward_mean",
    "reward_std",
    "reward_min",
    "reward_max",
    "group_reward_std_mean",
    "flat_group_fraction",
    "rewards/uneven",
    "distillation_loss",
]
FEEDBACK = {"include_environment_feedback": True, "feedback_template": " F: {feedback_raw}"}


@pytest.mark.parametrize(
    "options",
    [
        {},
        FEEDBACK | {"distillation_mode": "topk_logits", "distillation_topk": 20, "distillation_alpha": 0.5},
        FEEDBACK | {"environment_feedback_only_without_solution": True, "dont_reprompt_on_self_success": False},
        {"distillation_weight": 0.4, "num_iterations": 3, "epsilon": 0.02, "mask_truncated_completions": True},
        {"distillation_weight": 0.4, "num_iterations": 3, "loss_type": "grpo", "importance_sampling_level": "sequence"},
        {"distillation_weight": 0.6, "loss_type": "dr_grpo", "scale_rewards": "batch", "reward_weights": [2.0]},
    ],
    ids=str,
)
def test_sdpo(options, model):
    rows = [{"prompt": user(text), "privileged_context": "No." if i % 2 else " "} for i, text in enumerate(TEXTS)]
    options = {
        "num_generations": 4,
        "per_device_train_batch_size": 12,
        "reprompt_template": "{prompt}{solution}{feedback} Again.",
        "solution_template": " S: {successful_previous_attempt}",
    } | options
    names = SDPO_METRICS + ["policy_loss"] * ("distillation_weight" in options)
    compare("SDPO", model, rows, options, [f"self_distillation/{name}" for name in names], reward_funcs=uneven)
