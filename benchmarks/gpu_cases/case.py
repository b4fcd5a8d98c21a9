"""One case, and the process that runs it: python -m gpu_cases.case MODULE NAME FOLDER

The runner leaves `given.json` in the folder. This process keeps `found.json` there up to date, so that a case that
is killed loses nothing that it had measured.
"""

import faulthandler
import importlib
import json
import logging
import math
import os
import signal
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

# A warning from these packages says that a fast path is not used, or that the numbers have gone wrong.
_FAST_PATHS = ("burnish.kernels", "burnish.learner", "burnish.model", "burnish.sampling")


@dataclass(frozen=True)
class Case:
    run: Callable[["Check"], None]
    seconds: float = 300
    expects: str | None = None  # words of a warning that the case provokes on purpose
    rival: bool = False  # a setting of another library, which is passed over if it cannot run here


class Skipped(Exception):
    """What the case needs is not on this machine."""


class Check:
    """What a case is given: whether to use tiny shapes, a folder, what other cases measured, and a place to report."""

    def __init__(self, folder, *, small, others):
        self.folder, self.small, self.others = folder, small, others
        self.found = {"status": "error", "measurements": {}, "warnings": [], "traceback": None}

    def measure(self, name, value, *, at_most=None, at_least=None):
        """Record a value, beside its limit if it has one. A value that is not a number meets no limit."""
        limits = {key: bound for key, bound in [("at_most", at_most), ("at_least", at_least)] if bound is not None}
        entry = {"value": value} | limits
        if limits:
            entry["ok"] = bool((at_most is None or value <= at_most) and (at_least is None or value >= at_least))
        self.found["measurements"][name] = {key: _plain(each) for key, each in entry.items()}
        self.save()

    def save(self):
        write_json(self.folder / "found.json", self.found)


def _plain(value):
    """JSON has no NaN, and nobody reads a seventh digit."""
    if isinstance(value, float):
        return float(f"{value:.6g}") if math.isfinite(value) else str(value)
    return value


def write_json(path, data):
    """All at once, so that a process that is killed leaves no half of a file."""
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(json.dumps(data, indent=1) + "\n")
    partial.replace(path)


class Warnings(logging.Handler):
    """Keeps burnish's warnings, and tells the fallbacks among them by who gave them, whatever their wording."""

    def __init__(self, check, expected):
        super().__init__(logging.WARNING)
        self._check, self._expected, self.fell_back = check, expected, False

    def emit(self, record):
        message = record.getMessage()
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
        source = next((name for name in modules if name.startswith("burnish.") and name != "burnish.runtime.logs"), "")
        self.fell_back |= source.startswith(_FAST_PATHS) and not (self._expected and self._expected in message)
        self._check.found["warnings"].append(message)
        self._check.save()


def run_case(case, check):
    """Run it in this process, and return what it found."""
    warnings, found = Warnings(check, case.expects), check.found
    logging.getLogger("burnish").addHandler(warnings)
    try:
        case.run(check)
        within = all(entry.get("ok", True) for entry in found["measurements"].values())
        found["status"] = "fell back" if warnings.fell_back else "passed" if within else "failed"
    except Skipped as reason:
        found |= {"status": "skipped", "reason": str(reason)}
    except ModuleNotFoundError as error:
        reason = f"The package {error.name} is not installed."
        found |= {"status": "missing", "reason": reason, "traceback": traceback.format_exc()}
    except Exception as error:
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        found |= {"reason": reason, "traceback": traceback.format_exc()}
    finally:
        logging.getLogger("burnish").removeHandler(warnings)
    check.save()
    return found


def main():
    module, name, folder = sys.argv[1:]
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)  # says where a case was when its time ran out
    check = Check(Path(folder), **json.loads(Path(folder, "given.json").read_text()))
    run_case(importlib.import_module(module).CASES[name], check)
    os._exit(0)  # after a CUDA error, the interpreter may hang or abort as it shuts down


if __name__ == "__main__":
    importlib.import_module("gpu_cases.case").main()  # the copy whose `Skipped` the cases raise
