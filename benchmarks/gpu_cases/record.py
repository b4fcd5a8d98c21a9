"""gpu-check.json, which is meant to be sent to others, and the table that sums it up."""

import json
import re
from contextlib import suppress
from pathlib import Path

from gpu_cases.case import write_json
from gpu_cases.runner import ROOT

FORMAT_VERSION = 1


class Record:
    """Keeps the results in an earlier file only if they are of the same code, software, card and shapes."""

    def __init__(self, path, machine):
        self._path = path
        self._data = {"format_version": FORMAT_VERSION, **machine, "cases": {}}
        with suppress(FileNotFoundError, json.JSONDecodeError):
            if _alike(earlier := json.loads(path.read_text()), self._data):
                self._data["cases"] = earlier["cases"]
                self._data["versions"] = earlier["versions"] | machine["versions"]
        self._cases = self._data["cases"]

    def expect(self, stage, names, *, again=False):
        """List cases before they run, so that the file also shows what is left."""
        for name in names:
            if again or name not in self._cases:
                self._cases[name] = {"stage": stage, "status": "not run"}
        write_json(self._path, self._data)

    def add(self, name, found):
        self._cases[name] = {"stage": self._cases[name]["stage"]} | _without_paths(found)
        write_json(self._path, self._data)

    def status(self, name):
        return self._cases[name]["status"]

    def is_settled(self, name):
        return self.status(name) in ("passed", "passed over")

    def is_acceptable(self, name):
        return self.is_settled(name) or self.status(name) == "skipped"

    def given(self):
        """What a case is told: the shapes, and each settled case's values, which are None if it was passed over."""
        others = {
            name: {key: entry["value"] for key, entry in case["measurements"].items()}
            if case["status"] == "passed"
            else None
            for name, case in self._cases.items()
            if self.is_settled(name)
        }
        return {"small": self._data["small"], "others": others}

    def table(self, names):
        card, width = self._data["card"], max(map(len, names))
        lines = ["", f"{card['name'] if card else 'No GPU'}, at commit {self._data['commit'] or 'unknown'}"]
        for name in names:
            case = self._cases[name]
            seconds = f"{case['seconds']:.0f} s" if "seconds" in case else ""
            lines.append(
                f"{case['stage']}  {name:{width}}  {case['status']:11} {seconds:>5}  {_summary(case)}".rstrip()
            )
        left = sum(not self.is_acceptable(name) for name in names)
        verdict = (
            f"{left} of {len(names)} cases have not passed, and another run takes them up."
            if left
            else "No case failed."
        )
        lines += ["", f"{verdict} {self._path} has every measurement."]
        if self._data["small"]:
            lines.append("The shapes were tiny, so this run proves none of the claims about a GPU.")
        return "\n".join(lines)


def _alike(earlier, now):
    """A package that was installed in between, such as TRL for a later stage, outdates nothing."""
    if any(earlier.get(key) != now[key] for key in ("format_version", "commit", "sources", "card", "small")):
        return False
    return all(earlier["versions"].get(name, version) == version for name, version in now["versions"].items())


def _summary(case):
    """Why a case did not pass, or else its first measurements."""
    if reason := case.get("reason") or (case["status"] == "fell back" and case["warnings"][0]):
        return reason[:120]
    entries = case.get("measurements", {})
    numbers = [name for name, entry in entries.items() if not isinstance(entry["value"], dict)]
    missed = [name for name in numbers if entries[name].get("ok") is False]
    return "; ".join(_described(name, entries[name]) for name in (missed or numbers)[:2])


def _described(name, entry):
    shown = {key: f"{value:.4g}" if isinstance(value, float) else value for key, value in entry.items()}
    limits = [f" ({key.replace('_', ' ')} {shown[key]})" for key in ("at_most", "at_least") if key in entry]
    return f"{name} {shown['value']}{''.join(limits)}"


def _without_paths(value):
    """Files are named from the checkout or from site-packages, and all others by their last part alone."""
    if isinstance(value, dict):
        return {key: _without_paths(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_without_paths(each) for each in value]
    if not isinstance(value, str):
        return value
    value = value.replace(f"{ROOT}/", "").replace(f"{Path.home()}/", "/home/")
    value = re.sub(r"""/[^\s"']*-packages/""", "", value)
    return re.sub(r"""(?<![\w./])/(?:[^\s/"']+/)+""", ".../", value)
