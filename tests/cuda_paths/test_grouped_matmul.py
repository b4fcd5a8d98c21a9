"""The grouped product for experts: its numbers under the interpreter, and its build for each card."""

import pytest
import torch
from cuda_paths.counters import MIB, counting

from burnish.kernels.grouped_matmul import grouped_matmul, sort_pairs

ROUTINGS = {
    "one token": torch.tensor([4, 1]),
    "idle experts": torch.tensor([3, 0] * 9),
    "the most tiles": torch.tensor([0] * 17 + [1, 2, 3] + [4] * 18),
    "whole tiles": torch.tensor([2] * 32),
    "large tiles": torch.tensor([1] * 70 + [0, 4] * 9),
}


def plain_grouped_matmul(inputs, weights, experts):
    """The twin, for the [P] expert of each pair. It copies an expert's weights for every pair."""
    return torch.einsum("pk,pkn->pn", inputs.repeat_interleave(len(experts) // len(inputs), 0), weights[experts])


@pytest.mark.interpreted
@pytest.mark.parametrize("routing", ROUTINGS)
def test_it_matches_its_twin(routing):
    torch.manual_seed(0)
    experts = ROUTINGS[routing][torch.randperm(len(ROUTINGS[routing]))]
    stored = torch.randn(5, 70, 40)  # neither side is a whole number of blocks
    for weights, num_rows in ((stored, len(experts)), (stored.mT, len(experts) // 2), (stored.half(), len(experts))):
        inputs = torch.randn(weights.shape[1], num_rows, dtype=weights.dtype).T
        found = grouped_matmul(inputs, weights, *sort_pairs(experts, 5))
        torch.testing.assert_close(found, plain_grouped_matmul(inputs.double(), weights.double(), experts).to(found))


@pytest.mark.card("T4", "4090", "A100", "H100")
def test_it_builds_and_neither_waits_nor_copies_weights(card):
    dtype = torch.float16 if card == "T4" else torch.bfloat16
    weights = torch.empty(128, 1536, 2048, dtype=dtype, device="cuda").mT
    for num_tokens in (8, 512):  # one for each size of tile
        inputs = weights.new_empty(num_tokens, 2048)
        experts = torch.zeros(8 * num_tokens, dtype=torch.long, device="cuda")
        with counting() as counts:
            outputs = grouped_matmul(inputs, weights, *sort_pairs(experts, 128))
        assert (counts.triton_launches, counts.waits) == (1, 0)
        assert counts.allocated < outputs.nbytes + MIB
