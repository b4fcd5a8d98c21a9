"""The commands of the guide to scaling that need bitsandbytes or further processes. Two ranks stand for eight."""

import sys
from pathlib import Path

import pytest
from docs.listed import slow_check
from docs.manual import steps
from ranks import free_port

STEPS = [step for step in steps("docs/guides/scaling.md") if slow_check(step) == Path(__file__).name]


@pytest.mark.parametrize("step", [step for step in STEPS if "--load_in_4bit" not in step.text], ids=str)
def test_each_launcher_trains_and_saves(step, reader):
    meeting = f"--master_addr 127.0.0.1 --master_port {free_port()}"
    command = step.text.replace("--num_processes 8", "--num_processes 2")
    reader.shell(command.replace("--nproc_per_node 8", f"--nproc_per_node 2 {meeting}"))
    assert Path("tuned/model.safetensors").is_file()


def test_an_adapter_trains_on_a_quantized_base(reader, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "kernels", None)  # With it, the import fetches a kernel from the hub.
        import bitsandbytes  # noqa: F401
    [step] = (step for step in STEPS if "--load_in_4bit" in step.text)
    reader.take(step)
    assert "bitsandbytes" in Path("qlora/burnish_base.json").read_text()
