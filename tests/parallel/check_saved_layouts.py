"""What any layout saves, any other loads."""

import pytest
from passing_on import check_passing_on

from burnish import Parallel

ONE, FSDP, TENSOR = (1, None), (2, Parallel(shard=True)), (2, Parallel(tensor=2))
BOTH, HYBRID = (4, Parallel(shard=True, tensor=2)), (4, Parallel(shard=True, replicas=2))
OFFLOADED = (3, Parallel(shard=True, cpu_offload=True))


@pytest.mark.parametrize("lora", [False, True])
def test_every_layout(tmp_path, lora):
    check_passing_on(tmp_path, [ONE, BOTH, OFFLOADED, TENSOR, BOTH, (2, Parallel()), HYBRID, ONE], lora)


def test_experts_which_are_saved_under_other_names(tmp_path):
    check_passing_on(tmp_path, [ONE, FSDP, ONE], False, "qwen3_moe")
