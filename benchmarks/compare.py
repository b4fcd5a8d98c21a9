"""burnish's defaults against TRL, both at the script's own batch size and at its fastest. Prints a table.

python benchmarks/compare.py [--steps N] [--resume] [--memory] [WORKLOAD ...]

--memory compares peaks: with TRL's under fp32 weights and small micro-batches, and at ten times the rows.
Each run has a process of its own, and is added to bench.jsonl as soon as it ends.
"""

import argparse
import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import torch
from measure import ON_GPU, size_of
from workloads import WORKLOADS, build

from burnish.model.hardware import choose_device, choose_dtype

HEADER = """\
| Workload | Floor | burnish | TRL, same script | Lead | TRL, fastest | Lead | TRL's fastest setting |
| --- | --- | --- | --- | --- | --- | --- | --- |"""
MEMORY_HEADER = """\
| Workload | burnish | TRL | Ten times the rows | Growth |
| --- | --- | --- | --- | --- |"""
SAME_SCRIPT = ("script", "script+checkpointing")


def trl_settings(name, small=False):
    """The options to try TRL with, by name. Every one of them takes the same optimizer step as the script."""
    size = size_of(small)
    workload = build(name, size, steps=1)
    bf16 = choose_dtype(choose_device(None), None) == torch.bfloat16
    loading = {"dtype": "float32", "use_kernels": False}  # on a GPU, transformers would fetch kernels from the hub
    script = {"bf16": bf16, "gradient_checkpointing": False, "model_init_kwargs": loading}
    light = script | {"model_init_kwargs": loading | {"dtype": "bfloat16" if bf16 else "float32"}}
    prefix = "bf16-weights+" if bf16 else ""
    tuned = {f"{prefix}micro-batches": light | workload.small_micro_batches(size.split)}
    if not ON_GPU:
        return {"script": script} | tuned
    # A GPU may be faster on large batches in spite of their padding, or may not hold them without checkpointing.
    if bf16:
        tuned["bf16-weights"] = light
    if workload.method == "SFT":  # TRL's other trainers lack the option or ignore it
        flash = {"attn_implementation": "flash_attention_2"} if bf16 and find_spec("flash_attn") else {}
        unpadded = {"padding_free": True, "max_length": None, "model_init_kwargs": light["model_init_kwargs"] | flash}
        tuned[f"{prefix}padding-free"] = light | unpadded
    if find_spec("liger_kernel"):
        tuned |= {f"{label}+liger": options | {"use_liger_kernel": True} for label, options in tuned.items()}
    return {"script": script, "script+checkpointing": script | {"gradient_checkpointing": True}} | tuned


def trl_steps(name):
    """On a GPU, a step in which TRL samples takes half a minute and varies little, so one is timed after one."""
    return {"warmup": 1, "steps": 1} if ON_GPU and build(name, size_of(False), steps=1).samples else {}


def baselines(runs):
    """Of TRL's finished runs by setting: the fastest with the script's own batches and weights, and of them all."""

    def fastest(labels):
        return min((label for label in labels if label in runs), key=lambda label: runs[label]["step_s"], default=None)

    return fastest(SAME_SCRIPT), fastest(runs)


def in_new_process(name, library, options, *, small=False, **counts):
    """What `measure` returns, or else the end of what it printed, under "error"."""
    command = [sys.executable, Path(__file__).with_name("measure.py"), name, library, "--options", json.dumps(options)]
    command += ["--small"] * small + [f"--{key}={count}" for key, count in counts.items() if count]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        return {"error": f"Exit status {done.returncode}. {done.stderr[-2000:]}"}
    return json.loads(done.stdout.splitlines()[-1])


class Runs:
    """Runs as they are asked for, each of which is added to a file of JSON lines."""

    def __init__(self, file, *, resume):
        self._file = file
        self._earlier = list(map(json.loads, file.read_text().splitlines())) if resume and file.exists() else []

    def __call__(self, **asked):
        for line in reversed(self._earlier):
            if line["run"] == asked and "error" not in line["found"]:
                return line["found"]
        found = in_new_process(**asked)
        line = json.dumps({"run": asked, "found": found})
        with self._file.open("a") as file:
            print(line, file=file)
        print(line, file=sys.stderr, flush=True)
        return found


def table_row(name, run, steps, small):
    def theirs(options):
        counts = {"steps": steps} if steps else trl_steps(name)
        return run(name=name, library="trl", options=options, small=small, **counts)

    def cell(found):
        return f"{found['step_s']:.3g} s, {found['peak_gib']:.1f} GiB"

    # Ours runs between TRL's, so that a machine that drifts favours neither.
    (first, options), *others = trl_settings(name, small).items()
    tried = {first: theirs(options)}
    ours = run(name=name, library="burnish", options={}, small=small, steps=steps)
    if "error" in ours:
        sys.exit(f"{name} failed in burnish. {ours['error']}")
    tried |= {label: theirs(options) for label, options in others}
    finished = {label: found for label, found in tried.items() if "error" not in found}
    cells, (script, fastest) = [f"`{name}`", f"{ours['floor_s']:.3g} s", cell(ours)], baselines(finished)
    for found in map(finished.get, (script, fastest)):
        cells += [cell(found), f"{found['step_s'] / ours['step_s']:.1f}x"] if found else ["Failed", ""]
    failed = [f"{label} failed" for label in tried if label not in finished]
    return "| " + " | ".join([*cells, "; ".join(filter(None, [fastest, *failed]))]) + " |"


def memory_row(name, run, steps, small):
    """The larger run takes one step after the warm-up, which has more rows than all steps of the usual one."""

    def peak(library, options, **counts):
        found = run(name=name, library=library, options=options, small=small, **counts)
        if "error" in found and library == "burnish":
            sys.exit(f"{name} failed in burnish. {found['error']}")
        return found.get("peak_gib")

    size = size_of(small)
    lean = trl_settings(name, small)["script"] | build(name, size, steps=1).small_micro_batches(size.split)
    ours, theirs = peak("burnish", {}, steps=steps), peak("trl", lean, steps=steps)
    larger = peak("burnish", {}, steps=1, scale=10)
    cells = [f"{found:.2f} GiB" if found else "Failed" for found in (ours, theirs, larger)]
    return "| " + " | ".join([f"`{name}`", *cells, f"{larger / ours - 1:.0%}"]) + " |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS, help=", ".join(WORKLOADS))
    parser.add_argument("--steps", type=int, help="steps to time after the warm-up")
    parser.add_argument("--output", type=Path, default=Path("bench.jsonl"))
    parser.add_argument("--resume", action="store_true", help="take the runs that the output already has from there")
    parser.add_argument("--memory", action="store_true", help="compare peak memory in place of time")
    parser.add_argument("--small", action="store_true", help="a tiny model and short rows, to see that it runs")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {', '.join(unknown)}. Choose from {', '.join(WORKLOADS)}.")
    run = Runs(args.output, resume=args.resume)
    header, row = (MEMORY_HEADER, memory_row) if args.memory else (HEADER, table_row)
    print(header, *(row(name, run, args.steps, args.small) for name in args.workloads), sep="\n")


if __name__ == "__main__":
    main()
