"""TRL and burnish, given the same tokens and plain SGD in fp32, make the same update."""

import copy
from collections import defaultdict

import pytest
import torch
import transformers
import trl
from datasets import Dataset
from peft import LoraConfig
from plain import distance, flat_weights
from tiny import BASE, INST, tiny_model

import burnish

TEXTS = ["The cat sat", "Once upon a time there was", "2+2=", "The cat ran off to", "Hello", "A B C D E F G", "Why?"]
COMMON = {
    "optim": "sgd",
    "learning_rate": 0.05,
    "max_grad_norm": 0.0,
    "bf16": False,
    "use_cpu": True,
    "report_to": "none",
    "save_strategy": "no",
    "disable_tqdm": True,
    "logging_steps": 1,
}


def user(text):
    return [{"role": "user", "content": text}]


def assistant(text):
    return [{"role": "assistant", "content": text}]


def run(lib, method, rows, tokenizer_name, options, folder, architecture="llama", **arguments):
    """The update that training makes, and its logs."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name)
    model = tiny_model(architecture, vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    model.save_pretrained(folder / "model")
    config = getattr(lib, f"{method}Config")(output_dir=str(folder / "out"), **COMMON | options)
    trainer = getattr(lib, f"{method}Trainer")(
        model=str(folder / "model"),
        args=config,
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        **copy.deepcopy(arguments),
    )
    generator = torch.Generator().manual_seed(0)
    for name, parameter in trainer.model.named_parameters():
        if "lora_A" in name:
            parameter.data.normal_(std=0.2, generator=generator)
    before = flat_weights(trainer.model)
    trainer.train()
    return flat_weights(trainer.model) - before, trainer.state.log_history[:-1]


def assert_same(ours, theirs, metrics):
    assert distance(ours[0], theirs[0]) < 1e-4
    assert len(ours[1]) == len(theirs[1])
    for found, expected in zip(ours[1], theirs[1], strict=True):
        names = [name for name in (*metrics, "loss", "grad_norm", "learning_rate", "epoch") if name in expected]
        assert {n: found[n] for n in names} == pytest.approx({n: expected[n] for n in names}, rel=1e-3, abs=1e-4)
    assert set(metrics) <= set(theirs[1][0])


SFT_ROWS = {
    "text": [{"text": text} for text in TEXTS],
    "prompt and completion": [{"prompt": text, "completion": " and" * (1 + i % 4)} for i, text in enumerate(TEXTS)],
    "messages": [{"messages": user(text) + assistant(text[::-1])} for text in TEXTS],
}
SFT_METRICS = ("entropy", "mean_token_accuracy", "num_tokens")


@pytest.mark.parametrize(
    ("layout", "tokenizer", "options", "arguments"),
    [
        ("text", BASE, {}, {"architecture": "qwen3"}),
        ("prompt and completion", BASE, {"max_grad_norm": 1.0, "warmup_steps": 2}, {"architecture": "gpt2"}),
        ("prompt and completion", BASE, {"max_length": 7}, {"peft_config": LoraConfig(r=2)}),
        ("messages", INST, {}, {"architecture": "gemma2"}),
        ("messages", INST, {"router_aux_loss_coef": 0.1}, {"architecture": "qwen3_moe"}),
    ],
)
def test_sft(layout, tokenizer, options, arguments, tmp_path):
    options = {"per_device_train_batch_size": 3, "num_train_epochs": 2} | options
    ours, theirs = (
        run(lib, "SFT", SFT_ROWS[layout], tokenizer, options, tmp_path, **arguments) for lib in (burnish, trl)
    )
    assert_same(ours, theirs, SFT_METRICS)


def test_sft_with_accumulation_and_a_short_last_step(tmp_path):
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "num_train_epochs": 2}
    rows = SFT_ROWS["prompt and completion"]
    assert_same(*(run(lib, "SFT", rows, BASE, options, tmp_path) for lib in (burnish, trl)), ["num_tokens"])


DPO_METRICS = [
    *(f"{kind}/{side}" for kind in ("rewards", "logps", "logits") for side in ("chosen", "rejected")),
    *SFT_METRICS,
    "rewards/margins",
]


@pytest.mark.parametrize("reference", ["copy", "adapter off", "another model"])
def test_dpo(reference, tmp_path):
    rows = [{"prompt": t, "chosen": " and so" * (1 + i % 3), "rejected": " and not"} for i, t in enumerate(TEXTS)]
    arguments = {
        "copy": {},
        "adapter off": {"peft_config": LoraConfig(r=2)},
        "another model": {"ref_model": tiny_model("qwen3", vocab_size=49152, seed=1)},
    }[reference]
    options = {"per_device_train_batch_size": 3, "num_train_epochs": 2, "beta": 0.3}
    ours, theirs = (run(lib, "DPO", rows, BASE, options, tmp_path, **arguments) for lib in (burnish, trl))
    assert_same(ours, theirs, DPO_METRICS)
    assert ours[1][-1]["rewards/accuracies"] == pytest.approx(theirs[1][-1]["rewards/accuracies"])


GRPO_METRICS = [
    "reward",
    "reward_std",
    "rewards/varied/mean",
    "rewards/sometimes/std",
    "completions/mean_length",
    "completions/min_terminated_length",
    "completions/clipped_ratio",
    "num_tokens",
]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"loss_type": "grpo", "beta": 0.5, "temperature": 0.7, "gradient_accumulation_steps": 2},
        {
            "loss_type": "dr_grpo",
            "scale_rewards": "none",
            "reward_weights": [2.0, 0.5],
            "mask_truncated_completions": True,
        },
        {"beta": 0.5, "use_bias_correction_kl": False, "scale_rewards": "batch", "mask_truncated_completions": True},
        {"num_iterations": 3, "beta": 0.1, "epsilon": 0.02, "epsilon_high": 0.03, "delta": 1.05},
        {"num_iterations": 2, "gradient_accumulation_steps": 3, "steps_per_generation": 1},
    ],
    ids=str,
)
def test_grpo(options, tmp_path, monkeypatch):
    """We sample, and TRL is handed those samples. The stop token is made likely, so that lengths vary."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
    sampled = defaultdict(list)

    def varied(prompts, completion_ids, **_):
        return [sum(ids) % 5 / 2 for ids in completion_ids]

    def sometimes(completion_ids, **_):
        return [ids[0] % 3 or None for ids in completion_ids]

    generate = burnish.Sampler.generate

    def stop_early(sampler, prompts, params, n):
        groups = generate(sampler, prompts, params, n)
        for prompt, group in zip(prompts, groups, strict=True):
            for index, completion in enumerate(group):
                if (length := 1 + completion.tokens[0] % 8) <= len(completion.tokens):
                    tokens = completion.tokens[:length].copy()
                    tokens[-1] = tokenizer.eos_token_id
                    group[index] = burnish.Completion(tokens, completion.logprobs[:length], "stop", completion.version)
                sampled[tuple(prompt.tokens)].append(group[index].tokens.tolist())
        return groups

    def replay(prompts, trainer):
        prompt_ids = tokenizer(prompts).input_ids
        completion_ids = [sampled[tuple(ids)].pop(0) for ids in prompt_ids]
        return {"prompt_ids": prompt_ids, "completion_ids": completion_ids, "logprobs": None}

    monkeypatch.setattr(burnish.Sampler, "generate", stop_early)
    options = {
        "per_device_train_batch_size": 8,
        "num_generations": 4,
        "max_completion_length": 5,
        "max_steps": 4,
    } | options
    rows, rewards = [{"prompt": text} for text in TEXTS], [varied, sometimes]
    ours = run(burnish, "GRPO", rows, BASE, options, tmp_path, reward_funcs=rewards)
    theirs = run(trl, "GRPO", rows, BASE, options, tmp_path, reward_funcs=rewards, rollout_func=replay)
    one_part = options.get("gradient_accumulation_steps", 1) == 1  # TRL averages these over its micro-batches
    extra = ["entropy", "clip_ratio/region_mean", *["kl"] * ("beta" in options)] * one_part
    assert_same(ours, theirs, GRPO_METRICS + extra)
