"""The stand-in itself. If it stopped counting or refusing, the other tests would pass and show nothing."""

import psutil
import pytest
import torch
from cuda_paths.counters import GIB, MIB, counting

from burnish.model.hardware import free_memory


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


@pytest.mark.host(10)
def test_the_host_pins_what_it_has_and_no_more():
    with counting() as counts:
        kept = torch.empty(8 * GIB, dtype=torch.uint8, pin_memory=True)
    assert kept.is_pinned()
    assert (counts.pinned, free_memory(torch.device("cpu"))) == (8 * GIB, 2 * GIB)
    with pytest.raises(RuntimeError, match="out of memory"):
        torch.empty(4 * GIB, dtype=torch.uint8, pin_memory=True)


def test_a_copy_to_pinned_memory_gives_zeros_and_takes_no_memory():
    pinned = torch.empty(GIB, dtype=torch.uint8, pin_memory=True)
    pinned[:MIB] = pinned[-MIB:] = 1
    on_card, before = torch.empty_like(pinned, device="cuda"), psutil.Process().memory_info().rss
    pinned[1:-1].copy_(on_card[1:-1])
    assert psutil.Process().memory_info().rss - before < 64 * MIB
    assert pinned[:MIB].sum() == pinned[-MIB:].sum() == 1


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
