"""The server on two FSDP2 ranks."""

from serving import assert_ranks_train_as_one_process_does
from tiny import save_lettered


def test_two_sharded_ranks_train_as_one_process_does(tmp_path):
    assert_ranks_train_as_one_process_does(save_lettered(tmp_path / "model"), tmp_path, "--fsdp", "full_shard")
