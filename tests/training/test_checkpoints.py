import pytest

from burnish.training.checkpoints import Checkpoints


def writing(text):
    return lambda folder: (folder / "weights").write_text(text)


def contents(output_dir):
    return {folder.name: (folder / "weights").read_text() for folder in output_dir.iterdir()}


def test_a_failed_save_leaves_no_trace_and_loses_nothing(tmp_path):
    texts = ["whole"]

    def write(folder):
        (folder / "weights").write_text("half")
        (folder / "weights").write_text(texts.pop())

    checkpoints = Checkpoints(tmp_path, write, limit=1)
    checkpoints.save(1)
    with pytest.raises(IndexError):
        checkpoints.save(2)
    assert contents(tmp_path) == {"checkpoint-1": "whole"}


def test_a_rerun_says_what_it_replaces_and_prunes_only_its_own(tmp_path, caplog):
    earlier = Checkpoints(tmp_path, writing("old"), limit=None)
    for step in (2, 100):
        earlier.save(step)
    assert "earlier run" not in caplog.text
    later = Checkpoints(tmp_path, writing("new"), limit=2)
    for step in (1, 2, 3, 3):
        later.save(step)
    assert contents(tmp_path) == {"checkpoint-2": "new", "checkpoint-3": "new", "checkpoint-100": "old"}
    assert "earlier run" in caplog.text
