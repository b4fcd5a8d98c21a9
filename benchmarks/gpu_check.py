"""Prove or refute what burnish claims on a GPU, and write what was found to gpu-check.json.

python benchmarks/gpu_check.py [--stage N] [CASE ...]

It runs the checkout's source, and installs and downloads nothing. docs/reference/status.md describes the stages.
"""

import argparse
import importlib
import os
import sys
from pathlib import Path

from gpu_cases.record import Record
from gpu_cases.runner import ROOT, describe_machine, run_stage

STAGES = {1: "correctness", 2: "sampling", 3: "steps", 4: "memory", 5: "optional"}
# Everything runs without a network, and leaves no prepared data behind.
SETTINGS = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "BURNISH_CACHE": "off"}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help="run only these, even if they have passed")
    parser.add_argument("--stage", type=int, choices=STAGES, action="append", help="run only this stage")
    parser.add_argument("--output", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--minutes", type=float, default=8, help="after which a stage stops")
    parser.add_argument("--small", action="store_true", help="tiny shapes, to try the checks themselves")
    parser.add_argument("--cpu", action="store_true", help="the same without a GPU")
    return parser.parse_args()


def main():
    args = parse_arguments()
    sources = [str(ROOT / "src"), str(ROOT / "benchmarks")]
    sys.path[:0] = sources
    os.environ.update(SETTINGS, PYTHONPATH=os.pathsep.join(filter(None, [*sources, os.environ.get("PYTHONPATH")])))
    if args.cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    small = args.small or args.cpu
    record = Record(args.output, describe_machine(cpu=args.cpu) | {"small": small})

    modules = {stage: f"gpu_cases.{STAGES[stage]}" for stage in args.stage or STAGES}
    try:
        stages = {stage: importlib.import_module(module).CASES for stage, module in modules.items()}
    except ModuleNotFoundError as error:
        sys.exit(f"The package {error.name} is not installed. Install burnish's dependencies, and run this again.")
    if args.cases:
        if unknown := set(args.cases).difference(*stages.values()):
            sys.exit(f"There is no case {', '.join(sorted(unknown))} in these stages.")
        stages = {stage: {name: cases[name] for name in cases if name in args.cases} for stage, cases in stages.items()}
    for stage, cases in stages.items():
        record.expect(stage, cases, again=bool(args.cases))
    for stage, cases in stages.items():
        run_stage(modules[stage], cases, record, seconds=60 * args.minutes)

    names = [name for cases in stages.values() for name in cases]
    print(record.table(names))
    sys.exit(0 if all(map(record.is_acceptable, names)) else 1)


if __name__ == "__main__":
    main()
