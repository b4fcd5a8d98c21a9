"""Cases that end in every way, for the runner of `make gpu-check`. None imports torch."""

import os
import subprocess
import sys
import time

from gpu_cases.case import Case, Skipped

from burnish.runtime.logs import warn_once


def warning_from(module, message):
    def case(check):
        exec("warn_once(message)", {"__name__": module, "warn_once": warn_once, "message": message})

    return case


def hangs(check):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
    check.measure("child", child.pid)
    time.sleep(60)


def raises(check):
    raise ValueError(f"Cannot read {check.folder}/weights")


def skips(check):
    raise Skipped("It needs two GPUs.")


CASES = {
    "within": Case(lambda check: check.measure("error", 0.5, at_most=1)),
    "over": Case(lambda check: check.measure("error", 2.0, at_most=1)),
    "under": Case(lambda check: check.measure("lead", 2.0, at_least=3)),
    "nan": Case(lambda check: check.measure("error", float("nan"), at_most=1)),
    "fallback": Case(warning_from("burnish.learner.compiling", "The compiled path is not used.")),
    "provoked": Case(warning_from("burnish.learner.micro_batches", "Memory ran out."), expects="Memory ran out"),
    "advice": Case(warning_from("burnish.training.monitoring.record", "Most completions are cut off.")),
    "raises": Case(raises),
    "dies": Case(lambda check: os._exit(3)),
    "lacks": Case(lambda check: __import__("no_such_package")),
    "skips": Case(skips),
    "rival": Case(raises, rival=True),
    "hangs": Case(hangs, seconds=4),
    "reads": Case(lambda check: check.measure("seen", check.others["within"]["error"])),
}
