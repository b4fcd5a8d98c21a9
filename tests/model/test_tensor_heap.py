"""The allocator for large CPU tensors. It stays for the life of a process, so it is tried in another."""

import logging
import platform
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from ranks import on_ranks
from tiny import tiny_model

from burnish import Learner, Sequence
from burnish.kernels import tensor_heap
from burnish.objectives import CrossEntropy

pytestmark = pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or not shutil.which("c++"), reason="needs glibc and a C++ compiler"
)


def gradient():
    learner = Learner(tiny_model(intermediate_size=1024), bf16=False, device="cpu")
    learner.forward_backward([Sequence.from_completion([1, 2], range(60)).with_columns(weights=1)], CrossEntropy())
    return [parameter.grad for parameter in learner.model.parameters()]


def churn(seed):
    """Make and drop tensors of many sizes, each of which must keep its own number. Returns the highest address."""
    rng, live, highest = random.Random(seed), {}, 0
    for number in range(400):
        live[number] = made = torch.full((rng.randrange(2**14, 2**17),), number, dtype=torch.int32)
        assert made.data_ptr() % 64 == 0 and made.data_ptr() in tensor_heap.heap_addresses()
        highest = max(highest, made.data_ptr() + made.nbytes)
        if len(live) > 20:
            dropped = rng.choice(list(live))
            assert (live.pop(dropped) == dropped).all()
    return highest


def test_tensors_never_overlap_gaps_are_joined_and_no_bit_changes():
    def work():
        tensor_heap.heap_addresses.cache_clear()  # an earlier test may have installed one, which is not empty
        plain = gradient()
        assert not tensor_heap.heap_addresses.cache_info().currsize  # so small a model does not install it
        start = tensor_heap.heap_addresses().start
        with ThreadPoolExecutor(2) as pool:
            highest = max(pool.map(churn, range(2)))
        assert highest - start < 2 * 21 * 2**19  # without reuse it would be ten times that
        assert torch.empty(2**24).data_ptr() == start  # which is larger than any one gap was
        with pytest.raises(RuntimeError, match="allocate"):
            torch.empty(2**58)

        in_heap = gradient()
        assert any(each.data_ptr() in tensor_heap.heap_addresses() for each in in_heap)
        return all(map(torch.equal, in_heap, plain))

    assert on_ranks(1, work) == [True]


def test_without_a_compiler_torch_allocates_as_before(monkeypatch, caplog):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with caplog.at_level(logging.INFO, "burnish"):
        assert not tensor_heap.heap_addresses.__wrapped__()
    assert "C++ compiler" in caplog.text
