"""One very long example on a small card. Running out of memory and retrying is a warning, and so a failure."""

import pytest
import torch
from cuda_paths.counters import GIB, counting
from cuda_paths.shapes import CUDA, chats, in_four_bits, lora, shaped_model
from savings import force_savings

from burnish import Learner
from burnish.objectives import CrossEntropy


@pytest.mark.slow
@pytest.mark.card("4080")
@pytest.mark.host(32)
@pytest.mark.parametrize("compile", [None, False])
def test_8b_trains_with_qlora_on_49152_tokens(compile):
    model = in_four_bits("qwen3-8b", torch.bfloat16)
    model.config.max_position_embeddings = 49152
    learner = Learner(model, peft_config=lora(), compile=compile)
    assert bool(learner.policy.kernels.forwards) == (compile is None)
    _to_spare = torch.empty(GIB, dtype=torch.uint8, device=CUDA)
    for _ in range(2):
        learner.forward_backward(chats(1, 16, 49152 - 16), CrossEntropy())
        learner.optim_step(learning_rate=1e-5)
    assert torch.cuda.memory_stats()["num_ooms"] == 0


def test_offloading_pins_only_the_inputs_and_never_waits():
    learner = Learner(
        shaped_model("qwen3-0.6b", num_hidden_layers=3, vocab_size=1024), peft_config=lora(), compile=False
    )
    examples, peaks = chats(1, 1, 24576), []
    one_input = 24576 * 1024 * 2  # 48 MiB, which torch by itself would pin as 64
    for offloaded, inputs_pinned in [(False, 0), (False, 0), (True, 3), (True, 0)]:
        force_savings(learner, recomputed=3, offloaded=offloaded, mlp_tile=4096)
        torch.cuda.reset_peak_memory_stats()
        with counting() as counts:
            learner.forward_backward(examples, CrossEntropy())
        learner.zero_grad()
        assert counts.waits == 0
        assert counts.pinned == pytest.approx(inputs_pinned * one_input, abs=one_input / 10)
        peaks.append(torch.cuda.memory_stats()["requested_bytes.all.peak"])
    # Of the two inputs below the top layer, one is being fetched. The peak moves down, past an adapter's gradients.
    assert peaks[1] - peaks[3] == pytest.approx(one_input, rel=0.05)


@pytest.mark.slow
def test_compiled_tiles_of_any_length_and_number_neither_compile_nor_wait():
    learner = Learner(shaped_model("qwen3-0.6b", num_hidden_layers=2, vocab_size=40960), compile=True)
    force_savings(learner, recomputed=2, offloaded=True, mlp_tile=2048)
    learner.forward_backward(chats(1, 100, 5000), CrossEntropy())
    for length in (300, 2049, 9000, 20000):
        with counting() as counts:
            learner.forward_backward(chats(1, 100, length), CrossEntropy())
        assert (counts.compiles, counts.waits) == (0, 0), length
        assert counts.triton_launches > 0
