"""The benchmark's data and options. Words are common ones of one token each, so lengths are known in advance."""

import random
from dataclasses import dataclass, field
from functools import cache, partial

from peft import LoraConfig
from transformers import AutoTokenizer, DataCollatorForSeq2Seq

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = "the of and to in is that for it with as on be at by this from or have one"
GROUP = 8
WORKLOADS = ("sft", "dpo", "grpo", "sft-equal", "sft-lora", "sft-collator", "kto", "distillation", "agents")
_tokenizer = cache(AutoTokenizer.from_pretrained)


@dataclass(frozen=True)
class Size:
    rows: int  # sequences in an SFT or DPO step
    prompt: int  # median tokens
    answer: int
    groups: int  # prompts in a GRPO step
    new_tokens: int
    warmup: int
    steps: int
    split: int  # how many small micro-batches TRL is given in place of one of the script's


SIZES = {
    "cpu": Size(8, 160, 48, 2, 48, warmup=1, steps=4, split=8),
    "gpu": Size(16, 400, 200, 8, 256, warmup=3, steps=8, split=4),
    "small": Size(4, 24, 8, 2, 8, warmup=1, steps=1, split=4),  # with a tiny model, to see that a setting runs
}


@dataclass(frozen=True)
class Workload:
    method: str
    rows: list
    options: dict
    arguments: dict = field(default_factory=dict)
    passes: int = 3  # forward passes' worth of products in training: a backward pass is two, or one under an adapter
    samples: bool = False

    def small_micro_batches(self, split):
        """Options for the same step in smaller pieces, in which TRL pads less."""
        rows = self.options["per_device_train_batch_size"]
        # TRL's KTO estimates its KL term from the other rows of a micro-batch. GRPO keeps two as well.
        fewer = max(rows // split, 2 if self.method in ("KTO", "GRPO") else 1)
        pieces = self.options.get("gradient_accumulation_steps", 1) * rows // fewer
        return {"per_device_train_batch_size": fewer, "gradient_accumulation_steps": pieces}


def arbitrary_reward(completions, **_):
    """Varies within a group, so that no group can be skipped."""
    return [sum(ord(letter) for letter in reply["content"]) % 7 / 7 for reply, *_ in completions]


def look(word: str) -> str:
    """Look a word up.

    Args:
        word: The word.
    """
    return f"{word} {VOCABULARY}"


def mask_prompts(model, rows):
    """A collator that trains what follows the last turn's header."""
    tokenizer, features = _tokenizer(model), []
    header = tokenizer.encode("<|im_start|>assistant\n")
    for ids in (row["input_ids"] for row in rows):
        start = max(place for place in range(len(ids) + 1) if ids[place - len(header) : place] == header)
        features.append({"input_ids": ids, "labels": [-100] * start + ids[start:]})
    return DataCollatorForSeq2Seq(tokenizer)(features)


def build(name, size, steps, model=TOKENIZER):
    rng = random.Random(0)

    def words(count):
        return " ".join(rng.choices(VOCABULARY.split(), k=count))

    def row(*columns):
        """Lengths are log-normal, up to three times the median."""
        made = {}
        for column in columns:
            role, median = ("user", size.prompt) if column == "prompt" else ("assistant", size.answer)
            length = 1 + int(min(median * rng.lognormvariate(0, 0.6), 3 * median))
            made[column] = [{"role": role, "content": words(length)}]
        return made

    def offline(method, per_step, make_row, **more):
        options = {"per_device_train_batch_size": per_step, "max_length": 2048}
        return Workload(method, [make_row() for _ in range(per_step * steps)], options, **more)

    if name == "sft":
        return offline("SFT", size.rows, lambda: row("prompt", "completion"))
    if name == "sft-equal":  # no padding to remove, no prefix to share, and every token a target
        return offline("SFT", size.rows, lambda: {"text": words(size.prompt + size.answer)})
    if name == "sft-lora":
        adapter = {"peft_config": LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")}
        return offline("SFT", size.rows, lambda: row("prompt", "completion"), arguments=adapter, passes=2)
    if name == "sft-collator":
        collator = {"data_collator": partial(mask_prompts, model)}
        return offline("SFT", size.rows, lambda: row("prompt", "completion"), arguments=collator)
    if name == "dpo":
        return offline("DPO", size.rows // 2, lambda: row("prompt", "chosen", "rejected"), passes=4)
    if name == "kto":
        return offline("KTO", size.rows, lambda: row("prompt", "completion") | {"label": rng.random() < 0.5}, passes=4)
    if name == "distillation":
        options = {"per_device_train_batch_size": size.rows, "max_completion_length": size.new_tokens}
        rows = [row("prompt") for _ in range(size.rows * steps)]
        return Workload("Distillation", rows, options, {"teacher_model": model}, passes=4, samples=True)
    options = {
        "num_generations": GROUP,
        "per_device_train_batch_size": GROUP,
        "gradient_accumulation_steps": size.groups,
        "max_completion_length": size.new_tokens,
    }
    rows = [row("prompt") for _ in range(size.groups * steps)]
    arguments = {"reward_funcs": arbitrary_reward}
    if name == "agents":  # four turns of the scripted model, with a tool's result after each but the last
        options |= {"max_completion_length": 512, "max_tool_calling_iterations": 3}
        arguments |= {"tools": [look]}
    return Workload("GRPO", rows, options, arguments, samples=True)
