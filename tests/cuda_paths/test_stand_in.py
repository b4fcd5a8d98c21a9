"""The stand-in itself. If it stopped counting or refusing, the other tests would pass and show nothing."""

import pytest
import torch
from cuda_paths.counters import GIB, counting


@pytest.mark.card("T4", "4090", "H100")
def test_a_card_has_its_own_capability_and_memory(card):
    capability, gib = {"T4": ((7, 5), 14), "4090": ((8, 9), 23), "H100": ((9, 0), 79)}[card]
    assert torch.cuda.get_device_capability() == capability
    kept = torch.empty(gib * GIB, dtype=torch.uint8, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        kept.new_empty(GIB)


def test_launches_waits_and_copies_are_counted():
    values = torch.empty(256, device="cuda")
    with counting() as counts:
        assert (values + 1).clone()[0].item() == 0
    assert (counts.launches, counts.waits, counts.copied, counts.allocated) == (1, 1, 1024, 2048)
    assert counts.triton_launches == counts.compiles == 0


def test_a_wait_spoils_a_capture():
    values, graph = torch.empty(4, device="cuda"), torch.cuda.CUDAGraph()
    with counting() as counts:
        with torch.cuda.graph(graph):
            values += 1
        graph.replay()
    assert (counts.captures, counts.replays) == (1, 1)
    with pytest.raises(RuntimeError, match="capture"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        values[0].item()


@pytest.mark.interpreted
def test_memory_holds_values_under_the_interpreter():
    assert torch.arange(4).cuda().tolist() == [0, 1, 2, 3]
