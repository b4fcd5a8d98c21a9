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
from floor import step_floor
from random_models import save_random
from scripted import scripted_model
from workloads import SIZES, TOKENIZER, WORKLOADS, build

ON_GPU = torch.cuda.is_available()


class Stopwatch(transformers.TrainerCallback):
    """The time at the end of each step, and how many graphs had been compiled by then."""

    def __init__(self):
        self.times, self.graphs = [time.perf_counter()], []

    def on_step_end(self, *_, **__):
        if ON_GPU:
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())
        self.graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])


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


def size_of(small):
    return SIZES["small" if small else "gpu" if ON_GPU else "cpu"]


def model_of(name, folder, small):
    """The name or the folder of a workload's model."""
    if name == "agents":
        return scripted_model(folder, TOKENIZER, **({"num_hidden_layers": 1, "hidden_size": 36} if small else {}))
    return save_random(folder, small=small) if ON_GPU or small else TOKENIZER


def measure(name, library, options, *, small=False, scale=1, steps=None, warmup=None):
    """`steps` are timed after `warmup`. "first_s" runs from building the trainer to the end of its first step."""
    size = size_of(small)
    size = dataclasses.replace(size, rows=size.rows * scale, groups=size.groups * scale)
    warmup = warmup or size.warmup
    total = warmup + (steps or size.steps)
    module = importlib.import_module(library)
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": not ON_GPU, "seed": 0}
    with tempfile.TemporaryDirectory() as folder:
        model = model_of(name, f"{folder}/model", small)
        workload = build(name, size, total, model)
        rows = workload.rows
        if library == "trl":
            rows = importlib.import_module("datasets").Dataset.from_list(rows)
        if ON_GPU:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        options = quiet | {"logging_steps": total, "max_steps": total} | workload.options | options
        tokenizer, stopwatch = transformers.AutoTokenizer.from_pretrained(model), Stopwatch()
        trainer = getattr(module, f"{workload.method}Trainer")(
            model=model,
            args=getattr(module, f"{workload.method}Config")(f"{folder}/out", **options),
            train_dataset=rows,
            processing_class=tokenizer,
            callbacks=[stopwatch],
            **workload.arguments,
        )
        work = count_work(trainer.learner) if library == "burnish" else None
        summary = trainer.train().metrics

    spans = [after - before for before, after in itertools.pairwise(stopwatch.times)]
    found = {"step_s": statistics.median(spans[warmup:]), "first_s": spans[0], "peak_gib": peak_bytes() / 2**30}
    if calls := [
        entry["tools/call_frequency"] for entry in trainer.state.log_history if "tools/call_frequency" in entry
    ]:
        found["calls"] = statistics.fmean(calls)
    if work:
        timed = work()[warmup:]
        found |= step_floor(workload, trainer.learner.policy, timed)
        found |= {"tokens": statistics.median(step["computed"] for step in timed), "sampling": summary["time/sampling"]}
        found |= {"slowest_s": max(spans[1:]), "recompiles": stopwatch.graphs[-1] - stopwatch.graphs[0]}
    return {key: round(value, 4) for key, value in found.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=WORKLOADS)
    parser.add_argument("library", choices=["burnish", "trl"])
    parser.add_argument("--options", type=json.loads, default={}, help="config options, as JSON")
    parser.add_argument("--scale", type=int, default=1, help="multiply the rows in a step")
    parser.add_argument("--steps", type=int, help="steps to time after the warm-up")
    parser.add_argument("--warmup", type=int, help="steps before those")
    parser.add_argument("--small", action="store_true", help="a tiny model and short rows, to see that it runs")
    print(json.dumps(measure(**vars(parser.parse_args()))))


if __name__ == "__main__":
    main()
