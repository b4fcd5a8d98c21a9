"""Stage 4: planned against measured peaks, on a card that is capped to the size of smaller ones, and offloading."""

import time
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
import transformers
from random_models import TINY, in_four_bits, published_config, shaped_model, word_tokenizer
from workloads import VOCABULARY

import burnish
from burnish.configs.workload import memory_options
from burnish.model.hardware import choose_device, choose_dtype
from burnish.model.memory.machine import Machine
from burnish.model.memory.meta import planner_before_loading, size_before_loading
from burnish.model.memory.report import describe_plan
from gpu_cases import offloading
from gpu_cases.case import Case, Skipped
from gpu_cases.optional import require
from gpu_cases.reference import lora

GIB = 2**30
TOLERANCE = 0.1  # of the measured peak


@dataclass(frozen=True)
class Job:
    model: str
    mode: str  # "full", "lora" or "qlora"
    gib: float  # that the card has for torch
    method: str = "SFT"
    length: int = 2048  # of an example, or of a completion
    rows: int = 8  # in a step
    steps: int = 2
    shortest: float = 1.0  # the share of `length` down to which examples vary
    options: dict = field(default_factory=dict)  # of the trainer's config
    shape: dict = field(default_factory=dict)  # changes to the model's config


def by_place(completions, **_):
    return [float(index % 2) for index in range(len(completions))]


def rows_of(job):
    rng = np.random.default_rng(0)

    def words(count):
        return " " + " ".join(rng.choice(VOCABULARY.split(), count))

    prompt, count = min(128, job.length // 4), job.rows * job.steps
    lengths = rng.integers(job.shortest * job.length, job.length + 1, count)
    lengths[:: job.rows] = job.length  # in every step, since the first has no optimizer's state yet
    answers = {"SFT": ["completion"], "DPO": ["chosen", "rejected"], "GRPO": []}[job.method]
    # The stop token is added to each answer.
    return [{"prompt": words(prompt)} | {key: words(length - prompt - 1) for key in answers} for length in lengths]


def cap(gib):
    if not torch.cuda.is_available():
        raise Skipped("It reads the peaks of torch's CUDA allocator.")
    total = torch.cuda.mem_get_info()[1] / GIB
    if total < 0.97 * gib:
        raise Skipped(f"It needs a card of {gib} GiB.")
    torch.cuda.set_per_process_memory_fraction(min(1.0, gib / total))


def build(job, folder):
    """Return the trainer, and a function that plans for it from the config alone, as `burnish inspect` does."""
    cap(job.gib)
    options = {"per_device_train_batch_size": job.rows, "max_steps": job.steps, "save_strategy": "no"} | job.options
    options["train_sampling_strategy"] = "sequential"
    if job.method == "GRPO":  # one token in about 1,400 ends a completion, so that their lengths vary
        options |= {"max_completion_length": job.length, "generation_kwargs": {"stop_strings": [" w1234"]}}
    args = getattr(burnish, f"{job.method}Config")(str(folder), report_to="none", disable_tqdm=True, **options)
    device = choose_device(None)
    dtype, machine = choose_dtype(device, args.bf16, args.fp16), Machine.present(device)
    adapter, shape = None if job.mode == "full" else lora(), {"max_position_embeddings": 2**20} | job.shape
    (config := published_config(job.model, **shape)).save_pretrained(folder / "config")
    bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
    loading = {"quantization_config": bits} if job.mode == "qlora" else {}
    size = size_before_loading(folder / "config", dtype, peft_config=adapter, init_kwargs=loading)

    tokenizer = word_tokenizer(config.vocab_size)
    tokenizer.chat_template, tokenizer.eos_token = None, "<|pad|>"
    model = (in_four_bits if job.mode == "qlora" else shaped_model)(job.model, dtype, **shape)
    given = {"reward_funcs": by_place} if job.method == "GRPO" else {}
    trainer = getattr(burnish, f"{job.method}Trainer")(
        model,
        args=args,
        train_dataset=rows_of(job),
        processing_class=tokenizer,
        peft_config=adapter,
        **given,
    )
    workload = trainer.learner.memory.planner.workload
    return trainer, planner_before_loading(size, workload, memory_options(args), machine, args.parallelism, 1, False)


def shrunk(job):
    return replace(job, length=64, shape=job.shape | TINY, steps=min(job.steps, 4))


def peaks(check, job):
    """The run trains without running out, and both plans are close to its peak."""
    if job.mode == "qlora":
        require("bitsandbytes")
    job = shrunk(job) if check.small else job
    trainer, early = build(job, check.folder)
    torch.cuda.reset_peak_memory_stats()
    trainer.train()
    memory, measured = trainer.learner.memory, torch.cuda.max_memory_allocated()
    check.measure("plan", describe_plan(memory.plan))
    check.measure("longest_example", memory.planner.workload.longest, at_least=job.length * (job.method != "GRPO"))
    check.measure("out_of_memory", torch.cuda.memory_stats()["num_ooms"], at_most=0)
    check.measure("peak_gib", measured / GIB, at_most=job.gib)
    for name, plan in [("error_of_plan", memory.plan), ("error_before_loading", early.plan())]:
        limits = (
            {} if check.small else {"at_least": -TOLERANCE, "at_most": TOLERANCE}
        )  # or workspaces would outweigh it
        check.measure(name, plan.peak / measured - 1, **limits)


class Steps(transformers.TrainerCallback):
    """Keeps the time and the allocated bytes at the end of each step."""

    def __init__(self):
        self.times, self.allocated = [], []

    def on_step_end(self, *_, **__):
        torch.cuda.synchronize()
        self.times.append(time.perf_counter())
        self.allocated.append(torch.cuda.memory_allocated())


def watched(check, job):
    trainer, _ = build(shrunk(job) if check.small else job, check.folder)
    trainer.add_callback(steps := Steps())
    trainer.train()
    return steps


def growth(check):
    steps = watched(check, Job("qwen3-0.6b", "full", 23.5, "GRPO", length=64, rows=16, steps=30))
    check.measure("growth_mib", (steps.allocated[-1] - steps.allocated[2]) / 2**20, at_most=64)


def step_time(check, options):
    """What each kind of offloading costs, beside the same step with its layers only recomputed."""
    options = {"activation_checkpointing": True, "optimizer_offloading": False} | options
    steps = watched(check, Job("qwen3-0.6b", "full", 23.5, steps=5, options=options))
    check.measure("step_s", seconds := float(np.median(np.diff(steps.times))))
    if resident := check.others.get("time-resident"):
        check.measure("over_resident", seconds / resident["step_s"])


JOBS = {
    "full-1.7b-24gib": Job("qwen3-1.7b", "full", 23.5),
    "full-8b-80gib": Job("qwen3-8b", "full", 79.1),
    "lora-4b-t4": Job("qwen3-4b", "lora", 14.5, options={"fp16": True}),
    "grpo-lora-8b-24gib": Job("qwen3-8b", "lora", 23.5, "GRPO", length=1024),
    "qlora-8b-49152-16gib": Job("qwen3-8b", "qlora", 15.6, length=49152, rows=1),
}
TIMES = {"resident": {}, "optimizer": {"optimizer_offloading": True}, "inputs": {"activation_offloading": True}}
CASES = {
    **offloading.CASES,
    **{name: Case(partial(peaks, job=job), seconds=450) for name, job in JOBS.items()},
    **{f"time-{name}": Case(partial(step_time, options=options)) for name, options in TIMES.items()},
    "growth": Case(growth),
}
