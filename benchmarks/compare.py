"""burnish's defaults against TRL's fastest setting, each run in a process of its own. Prints a table.

python benchmarks/compare.py [--steps N] [WORKLOAD ...]
"""

import argparse
import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import torch
from workloads import WORKLOADS

from burnish.model.hardware import choose_device, choose_dtype

HEADER = """\
| Workload | Floor | burnish | TRL, fastest | Speed-up | Peak memory | TRL's, without checkpointing | TRL's, with |
| --- | --- | --- | --- | --- | --- | --- | --- |"""


def trl_settings():
    """With and without activation checkpointing, in the faster precision, and with Liger on a GPU that has it."""
    device = choose_device(None)
    bf16 = choose_dtype(device, None) == torch.bfloat16
    precision = {"bf16": bf16, "model_init_kwargs": {"dtype": "bfloat16" if bf16 else "float32"}}
    settings = [precision | {"gradient_checkpointing": on} for on in (False, True)]
    if device.type == "cuda" and importlib.util.find_spec("liger_kernel"):
        settings.append(settings[0] | {"use_liger_kernel": True})
    return settings


def measure(workload, steps, library, options):
    script = Path(__file__).with_name("measure.py")
    command = [sys.executable, script, workload, library, "--options", json.dumps(options)]
    command += ["--steps", str(steps)] if steps else []
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{workload} failed in {library} with {options}:\n{done.stderr[-2000:]}")
    line = done.stdout.splitlines()[-1]
    print(workload, library, json.dumps(options), line, file=sys.stderr, flush=True)
    return json.loads(line)


def table_row(workload, steps):
    first, *others = trl_settings()
    # Ours runs between TRL's, so that a machine that drifts favours neither.
    theirs = [measure(workload, steps, "trl", first)]
    ours = measure(workload, steps, "burnish", {})
    theirs += [measure(workload, steps, "trl", options) for options in others]
    fastest = min(run["step_s"] for run in theirs)
    times = [f"{seconds:.3g} s" for seconds in (ours["floor_s"], ours["step_s"], fastest)]
    peaks = [f"{run['peak_gib']:.1f} GiB" for run in (ours, *theirs[:2])]
    return "| " + " | ".join([workload, *times, f"{fastest / ours['step_s']:.1f}x", *peaks]) + " |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS)
    parser.add_argument("--steps", type=int, help="steps to time after the warm-up")
    args = parser.parse_args()
    print(HEADER, *(table_row(workload, args.steps) for workload in args.workloads), sep="\n")


if __name__ == "__main__":
    main()
