"""Runs each case in a process of its own, since a CUDA error spoils a process."""

import hashlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from gpu_cases.case import write_json

ROOT = Path(__file__).resolve().parents[2]


def describe_machine(*, cpu):
    """The code, the software and the card. Exits if there is no card."""
    done = subprocess.run([sys.executable, "-m", "gpu_cases.machine", *["--cpu"] * cpu], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr.strip() or f"Asking for the GPU ended with exit status {done.returncode}.")
    return {"commit": _commit(), "sources": _sources()} | json.loads(done.stdout.splitlines()[-1])


def _commit():
    with suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.strip()
    return None


def _sources():
    """A hash of the code that runs, which also tells edits apart, and copies that have no git history."""
    files = sorted(file for folder in ("src", "benchmarks") for file in (ROOT / folder).rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


def run_stage(module, cases, record, *, seconds):
    """Run what has not passed until the time is up. New cases go first, so that slow failures cannot starve them."""
    deadline = time.monotonic() + seconds
    waiting = [name for name in cases if not record.is_settled(name)]
    for name in sorted(waiting, key=lambda name: record.status(name) != "not run"):
        case, left = cases[name], deadline - time.monotonic()
        if left <= 0:
            return
        print(f"{name} ...", end=" ", flush=True)
        found = _run_apart(module, name, min(case.seconds, left), record.given())
        if found["status"] == "timed out" and left < case.seconds:
            found |= {"status": "not run", "reason": "The stage's time ran out.", "traceback": None}
        elif case.rival and found["status"] in ("error", "timed out"):
            found["status"] = "passed over"
        record.add(name, found)
        print(f"{found['status']} after {found['seconds']:.0f} s", flush=True)


def _run_apart(module, name, seconds, given):
    with tempfile.TemporaryDirectory() as temporary:
        folder, start = Path(temporary), time.monotonic()
        write_json(folder / "given.json", given)
        with (folder / "output").open("wb") as output:
            command = [sys.executable, "-m", "gpu_cases.case", module, name, folder]
            status = _wait(subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True), seconds)
        found = {"status": "error", "measurements": {}, "warnings": [], "traceback": None}
        with suppress(FileNotFoundError):
            found = json.loads((folder / "found.json").read_text())
        if status != 0:
            reason = f"It was stopped after {seconds:.0f} s." if status is None else f"It died with status {status}."
            tail = (folder / "output").read_text(errors="replace")[-8000:]
            found |= {"status": "timed out" if status is None else "error", "reason": reason, "traceback": tail}
        return found | {"seconds": round(time.monotonic() - start, 1)}


def _wait(process, seconds):
    """The exit status, or None if time ran out. Whatever the process started ends with it, and frees the card."""
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(5)
        return None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
