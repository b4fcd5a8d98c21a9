"""burnish on the path, but not installed."""

import importlib.metadata
from pathlib import Path

import burnish
from burnish.cli import main
from burnish.data.store import cache


def test_it_trains_saves_and_knows_its_version(sft, monkeypatch, capsys):
    installed, distribution = importlib.metadata.version("burnish"), importlib.metadata.distribution
    monkeypatch.setattr(importlib.metadata, "distribution", lambda name: distribution(name.replace("burnish", "none")))
    cache._code_version.cache_clear()
    assert cache._code_version()
    trainer = sft(max_steps=1)
    trainer.train()
    trainer.save_model()
    assert f"| burnish | {installed} |" in Path(trainer.args.output_dir, "README.md").read_text().replace("`", "")
    assert main(["--version"]) == 0
    assert capsys.readouterr().out.endswith(f"burnish {installed}\n")
    assert burnish.__version__ == installed
