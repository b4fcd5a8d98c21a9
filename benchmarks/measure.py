"""Time one workload in one library, through the interface that they share. Prints a line of JSON.

python benchmarks/measure.py sft trl --options '{"gradient_checkpointing": false}'
"""

import argparse
import dataclasses
import importlib
import itertools
import json
import os
import resource
import statistics
import sys
import tempfile
import time

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["BURNISH_CACHE"] = "off"

import torch
import transformers
from datasets import Dataset
from floor import step_floor
from scripted import scripted_model
from workloads import SIZES, TOKENIZER, WORKLOADS, build

ON_GPU = torch.cuda.is_available()


class Stopwatch(transformers.TrainerCallback):
    def __init__(self):
        self.times = [time.perf_counter()]

    def on_step_end(self, *_, **__):
        if ON_GPU:
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())


def random_model(folder, tokenizer):
    """The shape of Qwen3-0.6B."""
    config = transformers.Qwen3Config(
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=28,
        num_attention_heads=16,
        num_key_value_heads=8,
        tie_word_embeddings=True,
        eos_token_id=tokenizer.eos_token_id,
    )
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def count_work(learner):
    """Record what each step gives the learner, for the floor."""
    steps, forward_backward = [], learner.forward_backward

    def counted(units, loss):
        steps.append(([len(sequence.at) for unit in units for sequence in unit], forward_backward(units, loss)))
        return steps[-1][1]

    learner.forward_backward = counted
    return lambda: [
        {"computed": result.metrics["tokens/computed"], "targets": sum(lengths), "longest": max(lengths)}
        for lengths, result in steps
    ]


def peak_bytes():
    if ON_GPU:
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("library", choices=["burnish", "trl"])
    parser.add_argument("--options", type=json.loads, default={}, help="config options, as JSON")
    parser.add_argument("--scale", type=int, default=1, help="multiply the rows in a step")
    parser.add_argument("--steps", type=int, help="steps to time after the warm-up")
    parser.add_argument("--tokenizer", default=TOKENIZER)
    args = parser.parse_args()

    size = SIZES["gpu" if ON_GPU else "cpu"]
    size = dataclasses.replace(size, rows=size.rows * args.scale, groups=size.groups * args.scale)
    steps = size.warmup + (args.steps or size.steps)
    library = importlib.import_module(args.library)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.tokenizer)
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": not ON_GPU, "seed": 0}
    quiet["logging_steps"] = steps
    with tempfile.TemporaryDirectory() as folder:
        model = random_model(f"{folder}/model", tokenizer) if ON_GPU else TOKENIZER
        if args.workload == "agents":
            model = scripted_model(f"{folder}/scripted", TOKENIZER)
            tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        workload, stopwatch = build(args.workload, size, steps, teacher=model), Stopwatch()
        options = quiet | workload.options | args.options
        trainer = getattr(library, f"{workload.method}Trainer")(
            model=model,
            args=getattr(library, f"{workload.method}Config")(folder, max_steps=steps, **options),
            train_dataset=Dataset.from_list(workload.rows),
            processing_class=tokenizer,
            callbacks=[stopwatch],
            **workload.arguments,
        )
        work = count_work(trainer.learner) if args.library == "burnish" else None
        summary = trainer.train().metrics

    first, *later = (after - before for before, after in itertools.pairwise(stopwatch.times))
    found = {"step_s": statistics.median(later[size.warmup - 1 :]), "first_s": first, "peak_gib": peak_bytes() / 2**30}
    if calls := [
        entry["tools/call_frequency"] for entry in trainer.state.log_history if "tools/call_frequency" in entry
    ]:
        found["calls"] = statistics.fmean(calls)
    if work:
        timed = work()[size.warmup :]
        found |= step_floor(workload, trainer.learner.policy, timed)
        found |= {"tokens": statistics.median(step["computed"] for step in timed), "sampling": summary["time/sampling"]}
    print(json.dumps({name: round(value, 3) for name, value in found.items()}))


if __name__ == "__main__":
    main()
