"""What the card and the host hold when the masters and the optimizer's state are offloaded."""

import os
from functools import partial

import psutil
import pytest
import torch
import transformers
from cuda_paths.counters import GIB, MIB, counting, totals
from cuda_paths.shapes import CUDA, chats, shaped_model

from burnish import InputError, Learner
from burnish.model.memory import host
from burnish.objectives import CrossEntropy

QWEN3_1_7B = {"hidden_size": 2048, "intermediate_size": 6144}  # its differences from 0.6B


def eight_bit(parameters):
    from bitsandbytes.optim import AdamW8bit  # its import starts CUDA

    return AdamW8bit(parameters)


def peak_of(action):
    """The most bytes that the card held during it, beyond those before."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    action()
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        pytest.param("qwen3-0.6b", QWEN3_1_7B, marks=pytest.mark.card("4090"), id="1.7b"),
        pytest.param("qwen3-8b", {}, marks=[pytest.mark.card("H100"), pytest.mark.slow]),
    ],
)
def test_the_card_holds_6_bytes_a_parameter_and_the_host_12(name, changes):
    model = shaped_model(name, **changes)
    learner, count = Learner(model, compile=False, activation_checkpointing=True), model.num_parameters()
    assert learner.is_offloaded
    largest = max(parameter.nbytes for parameter in model.parameters())
    for needed in (largest, 0):
        assert torch.cuda.memory_allocated() < 2 * count + 128 * MIB
        learner.forward_backward(chats(2, 1024, 1024), CrossEntropy())
        assert torch.cuda.memory_allocated() < 6 * count + 128 * MIB
        assert peak_of(partial(learner.optim_step, max_grad_norm=1.0)) < needed + 16 * MIB
    assert totals().pinned == pytest.approx(12 * count, rel=1e-3)
    assert torch.cuda.memory_stats()["num_ooms"] == 0
    assert model.device == CUDA


@pytest.mark.parametrize(
    "optimizer",
    [
        partial(torch.optim.AdamW, foreach=True),
        partial(torch.optim.SGD, momentum=0.9, weight_decay=0.1),
        pytest.param(partial(transformers.Adafactor, beta1=0.9), marks=pytest.mark.slow),
        pytest.param(eight_bit, marks=pytest.mark.slow),
    ],
)
def test_no_optimizer_has_its_state_on_the_card_as_it_steps_saves_or_loads(optimizer, tmp_path, monkeypatch):
    monkeypatch.setattr("burnish.learner.offloading._GROUP_SIZE", 2**18)
    model = shaped_model("smollm2-135m", num_hidden_layers=12, hidden_size=288, intermediate_size=768, vocab_size=1024)
    learner, count = Learner(model, compile=False), model.num_parameters()
    learner.offload_optimizer()
    learner.optimizer = optimizer(model.parameters())
    for _ in range(2):
        learner.forward_backward(chats(1, 8, 8), CrossEntropy())
        assert peak_of(learner.optim_step) < count / 2
    assert peak_of(partial(learner.save, tmp_path, optimizer=True)) == 0
    monkeypatch.setenv("NULL_CUDA_HOST_GIB", str((totals().pinned + MIB) / GIB))
    with counting() as counts:
        assert peak_of(partial(learner.load, tmp_path)) < count / 2
    assert abs(counts.pinned) < MIB


def test_saving_copies_nothing_within_the_host(tmp_path, monkeypatch):
    learner, held = Learner(shaped_model("smollm2-135m", num_hidden_layers=1), compile=False), []
    learner.offload_optimizer()
    learner.forward_backward(chats(1, 8, 8), CrossEntropy())
    learner.optim_step()
    before, process = psutil.Process().memory_info().rss, psutil.Process()
    for writer in ("burnish.runtime.serialization.save_file", "transformers.modeling_utils.safe_save_file"):
        monkeypatch.setattr(writer, lambda *_, **__: held.append(process.memory_info().rss - before))
    learner.save(tmp_path, optimizer=True)
    assert len(held) == 2
    assert max(held) < learner.model.num_parameters()


def test_pinned_memory_is_freed_with_its_last_view_once_the_card_is_idle():
    tensor = torch.empty(3 * MIB, dtype=torch.uint8, device=CUDA)
    host.move_to_host(tensor)
    view = tensor[1:]
    del tensor
    assert totals().pinned == 3 * MIB
    with counting() as counts:
        del view
    assert (counts.pinned, counts.waits) == (-3 * MIB, 1)


def test_freeing_spoils_no_capture_and_no_fork():
    tensors, other = [host.copy_to_host(torch.empty(MIB), CUDA) for _ in range(2)], torch.empty(4, device=CUDA)
    if not (child := os.fork()):
        with counting() as counts:
            tensors.clear()
        os._exit(counts.waits)
    assert os.waitpid(child, 0)[1] == 0
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        other += 1
        tensors.pop()
    assert totals().pinned == 8 * MIB
    tensors.pop()
    assert totals().pinned == 0


@pytest.mark.host(0.1)
@pytest.mark.parametrize("seems_free", [False, True])
def test_a_host_that_cannot_pin_enough_is_a_clear_error(seems_free, monkeypatch):
    if seems_free:
        monkeypatch.setattr(host, "free_memory", lambda _: GIB)
    with pytest.raises(InputError, match=r"cannot pin another 0\.25 GiB .* LoRA"):
        host.move_to_host(torch.empty(2**26, device=CUDA))
    assert totals().pinned == 0
    assert (torch.empty(4, device=CUDA) + 1).sum().item() == 0  # CUDA is left without an error


def test_kernels_that_do_not_write_to_the_host_are_refused(monkeypatch):
    monkeypatch.setattr(host, "_kernels_reach_host", host._kernels_reach_host.__wrapped__)
    with pytest.raises(InputError, match="cannot use the host's memory"):
        host.move_to_host(torch.empty(4, device=CUDA))
