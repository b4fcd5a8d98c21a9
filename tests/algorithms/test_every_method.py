"""Every method: one gradient, with no pad token, in full and under LoRA; and no NaN on the barest inputs."""

import contextlib
import functools
import math

import pytest
from peft import LoraConfig
from plain import distance, flat_weights
from tiny import save_lettered

import burnish
from burnish.cli.commands import METHODS

SYSTEM = {"role": "system", "content": "Answer."}
PROMPTS = [[SYSTEM, {"role": "user", "content": "ab" * (row % 3) + str(row)}] for row in range(12)]


def answer(row, length):
    return [{"role": "assistant", "content": (str(row) + "xyzxyzxyz")[: 1 + length % 9]}]


ASKED = [{"prompt": prompt} for prompt in PROMPTS]
ANSWERED = [row | {"completion": answer(n, 5 * n)} for n, row in enumerate(ASKED)]
PAIRED = [row | {"chosen": answer(n, 2 * n), "rejected": answer(n + 1, 7 * n)} for n, row in enumerate(ASKED)]
LABELLED = [row | {"label": n % 2 == 0} for n, row in enumerate(ANSWERED)]
HINTED = [row | {"privileged_context": "hint " * (1 + n % 3)} for n, row in enumerate(ASKED)]


def reward(completion_ids, **_):
    return [float(ids[0] % 2) + sum(ids) % 7 / 10 for ids in completion_ids]


def coarse_reward(completion_ids, **_):
    return [float(ids[0] % 3 == 0) for ids in completion_ids]


SHORT = {"max_completion_length": 6}
GROUPS = SHORT | {"num_generations": 4}
REWARDED = {"reward_funcs": reward}
TAUGHT = {"teacher_model": "teacher"}
# The class, its rows, its options and its further arguments.
CASES = {
    "sft": ("SFT", ANSWERED, {}, {}),
    "sft, dft": ("SFT", ANSWERED, {"loss_type": "dft"}, {}),
    "dpo": ("DPO", PAIRED, {"loss_type": ["sigmoid", "ipo", "sft"], "ld_alpha": 0.5}, {}),
    "dpo, aot": ("DPO", PAIRED, {"loss_type": ["aot"]}, {}),
    "orpo": ("ORPO", PAIRED, {}, {}),
    "cpo": ("CPO", PAIRED, {"loss_type": "simpo", "alpha": 0.1}, {}),
    "kto": ("KTO", LABELLED, {}, {}),
    "kto, apo": ("KTO", LABELLED, {"loss_type": "apo_zero_unpaired"}, {}),
    "reward": ("Reward", PAIRED, {"center_rewards_coefficient": 0.1}, {}),
    "grpo": ("GRPO", ASKED, GROUPS | {"beta": 0.1, "entropy_coef": 0.01}, REWARDED),
    "grpo, entropy mask": ("GRPO", ASKED, GROUPS | {"top_entropy_quantile": 0.5}, REWARDED),
    "grpo, kl_cov": ("GRPO", ASKED, GROUPS | {"policy_loss_type": "kl_cov", "num_iterations": 2}, REWARDED),
    "grpo, clip_cov": ("GRPO", ASKED, GROUPS | {"policy_loss_type": "clip_cov"}, REWARDED),
    "rloo": ("RLOO", ASKED, GROUPS, REWARDED),
    "dppo": ("DPPO", ASKED, GROUPS | {"divergence_type": "topk_tv", "num_iterations": 2}, REWARDED),
    "gfpo": ("GFPO", ASKED, GROUPS | {"num_remains_in_group": 2, "group_filter": "reward_per_token"}, REWARDED),
    "grpo_with_replay_buffer": (
        "GRPOWithReplayBuffer",
        ASKED,
        SHORT | {"num_generations": 2},
        {"reward_funcs": coarse_reward},
    ),
    "async_grpo": ("AsyncGRPO", ASKED, GROUPS | {"use_vllm": False, "max_staleness": 0}, REWARDED),
    "online_dpo": ("OnlineDPO", ASKED, {"max_new_tokens": 6}, REWARDED),
    "ppo": ("PPO", ASKED, {"response_length": 6}, REWARDED),
    "distillation": ("Distillation", ASKED, SHORT, TAUGHT),
    "gkd": ("GKD", ANSWERED, {"max_new_tokens": 6}, TAUGHT),
    "sdft": ("SDFT", HINTED, GROUPS | {"teacher_model_kind": "ema"}, {}),
    "sdpo": ("SDPO", ASKED, GROUPS | {"distillation_weight": 0.5}, REWARDED),
    "ssd": ("SSD", ASKED, SHORT | {"temperature": 0.7, "filter_empty": False}, {}),
}
# By their definitions, these take a statistic over per_device_train_batch_size rows.
PER_BATCH = {"dpo, aot", "kto", "grpo, entropy mask", "grpo, kl_cov", "grpo, clip_cov"}
VARIATIONS = {
    "packed": {"layout": "packed"},
    "rows": {"layout": "rows"},
    "small micro-batches": {"micro_batch_tokens": 50, "activation_checkpointing": True},
    "accumulated": {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4},
}


@pytest.fixture(scope="module")
def update(tmp_path_factory):
    """The change of weights over two SGD steps, of which the second starts away from the reference."""
    root = tmp_path_factory.mktemp("every")
    model, teacher = save_lettered(root / "model"), save_lettered(root / "teacher", hidden_size=16, seed=1)

    @functools.cache
    def run(case, lora, variation=None):
        name, rows, options, arguments = CASES[case]
        quiet = {"use_cpu": True, "bf16": False, "save_strategy": "no", "disable_tqdm": True}
        steps = {"optim": "sgd", "learning_rate": 0.05, "max_steps": 2, "per_device_train_batch_size": 8}
        trainer = getattr(burnish, f"{name}Trainer")(
            model=model,
            args=getattr(burnish, f"{name}Config")(
                str(root / "out"), **quiet | steps | options | VARIATIONS.get(variation, {})
            ),
            train_dataset=rows * 2,
            peft_config=LoraConfig(r=4, init_lora_weights=False) if lora else None,
            **arguments | ({"teacher_model": teacher} if arguments is TAUGHT else {}),
        )
        assert name == "Reward" or trainer.processing_class.pad_token is None
        before = flat_weights(trainer.model)
        trainer.train()
        return flat_weights(trainer.model) - before

    return run


def test_every_command_is_among_the_cases():
    assert set(METHODS) == {case.partition(",")[0] for case in CASES}


@pytest.mark.parametrize(
    ("case", "lora", "variation"),
    [
        (case, lora, variation)
        for case in CASES
        for lora, variation in [*((False, variation) for variation in VARIATIONS), (True, "small micro-batches")]
        if not (variation == "accumulated" and case in PER_BATCH)
    ],
)
def test_one_gradient(update, case, lora, variation):
    assert distance(update(case, lora, variation), update(case, lora)) < 5e-4


SCORED = [case for case, (*_, arguments) in CASES.items() if "reward_funcs" in arguments]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_lettered(tmp_path_factory.mktemp("model"))


@pytest.fixture
def check(model, tmp_path):
    """Train twice at the edge of having nothing to learn from. The logs and the weights must stay finite."""

    def run(case, num_rows=None, reward=None, error=None, **more):
        name, rows, options, arguments = CASES[case]
        quiet = {"use_cpu": True, "bf16": False, "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}
        given = {"teacher_model": model} if arguments is TAUGHT else {"reward_funcs": reward} if reward else arguments
        args = getattr(burnish, f"{name}Config")(str(tmp_path), **quiet | {"max_steps": 2} | options | more)
        trainer = getattr(burnish, f"{name}Trainer")(model=model, args=args, train_dataset=rows[:num_rows], **given)
        for _ in range(2):
            with pytest.raises(burnish.InputError, match=error) if error else contextlib.nullcontext():
                trainer.train()
            assert trainer.state.global_step == 2
            logs = trainer.state.log_history
            assert not [name for entry in logs for name, value in entry.items() if not math.isfinite(value)]
        assert flat_weights(trainer.model).isfinite().all()

    return run


@pytest.mark.parametrize("case", CASES)
def test_one_row(check, case):
    check(case, num_rows=1)


@pytest.mark.parametrize("case", SCORED)
def test_no_completion_is_scored(check, case):
    check(case, reward=lambda completions, **_: [None] * len(completions), error="Every reward was None")


@pytest.mark.parametrize("case", [case for case in SCORED if case not in ("ppo", "online_dpo", "async_grpo")])
def test_every_completion_is_masked(check, case):
    check(case, mask_truncated_completions=True, max_completion_length=1)


@pytest.mark.parametrize("case", ["grpo", "sdpo", "sdft"])
def test_a_step_gets_no_completion(check, case):
    check(case, num_rows=1, per_device_train_batch_size=1, steps_per_generation=8)
