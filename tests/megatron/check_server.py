"""The server on Megatron."""

from pathlib import Path

from serving import assert_ranks_train_as_one_process_does
from tiny import save_lettered

WRAPPER = Path(__file__).with_name("shimmed.py")


def test_megatron_serves_as_the_torch_learner_does(tmp_path):
    model, flags = save_lettered(tmp_path / "model", "qwen3"), "--learner_backend megatron --tensor_parallel_size 2"
    assert_ranks_train_as_one_process_does(model, tmp_path, *flags.split(), command=[WRAPPER])
    assert "Megatron: " in (tmp_path / "output").read_text()
