"""The guide's command for Megatron, on four ranks in place of eight. It needs Megatron's environment."""

import sys
from pathlib import Path

from docs.listed import slow_check
from docs.manual import ROOT, steps


def test_megatron_trains_and_saves(reader):
    [step] = (step for step in steps("docs/guides/scaling.md") if slow_check(step) == Path(__file__).name)
    command = step.text.replace("burnish", f"{sys.executable} {ROOT / 'tests/megatron/shimmed.py'}", 1)
    reader.shell(command.replace("--num_processes 8", "--num_processes 4"))
    assert Path("tuned/model.safetensors").is_file()
