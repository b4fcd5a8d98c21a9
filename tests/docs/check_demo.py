"""The demo's task is learned in fp16, on a CPU."""

import re
import runpy
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

DEMO = Path(__file__).parents[2] / "examples" / "demo.py"


@pytest.fixture
def fast_products():
    """Multiply fp16 matrices as a GPU does, with sums in fp32 and one rounding. torch's own way is far slower."""

    def product(operator, *tensors, **options):
        wide = tensors[-1].dtype == torch.float16
        operands = [tensor.float() if wide else tensor for tensor in tensors]
        return operator(*operands, out=operands[-1].new_empty(0), **options).to(tensors[-1].dtype)

    library = torch.library.Library("aten", "IMPL")
    for name in ("mm", "bmm", "addmm"):
        library.impl(name, partial(product, getattr(torch.ops.aten, name).out), "CPU")
    yield
    library._destroy()


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
def test_fp16_learns_the_task(fast_products, monkeypatch, capsys, caplog):
    monkeypatch.setattr(sys, "argv", [str(DEMO), "--fp16"])
    runpy.run_path(str(DEMO), run_name="__main__")
    before, after = map(int, re.findall(r"(\d+)% of 100 held-out", capsys.readouterr().out))
    with capsys.disabled():
        print(f"\nIn fp16, {before}% were right before and {after}% after.")
    assert "in fp16 with fp32 masters" in caplog.text and "skipped" not in caplog.text
    assert before < 20 and after > 80
