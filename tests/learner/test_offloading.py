"""On a CPU, offloading makes the same moves as on a GPU, to ordinary memory. None of them may change a bit."""

import sys
from functools import partial

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from plain import flat_weights, forest
from tiny import tiny_model
from torch.optim import SGD, AdamW

from burnish import Learner
from burnish.learner import offloading
from burnish.model.memory.host import is_on_host, move_to_host, view_on_cpu
from burnish.objectives import CrossEntropy

pytestmark = pytest.mark.device


class CountsByGroup(torch.optim.Optimizer):
    """It counts steps and takes a norm by group, and goes on using a tensor that it has put into its state."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "step": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["step"] += 1
            norm = torch.nn.utils.get_total_norm([p.grad for p in group["params"]])
            for p in group["params"]:
                total = self.state[p].setdefault("total", torch.zeros_like(p))
                p -= group["lr"] * total.add_(p.grad / norm) / group["step"]


OPTIMIZERS = {
    "fused": partial(AdamW, fused=True),
    "foreach": partial(AdamW, foreach=True),
    "momentum": partial(SGD, momentum=0.9, foreach=True),
    "adafactor": partial(transformers.Adafactor, relative_step=False, scale_parameter=False, beta1=0.9),
    "by group": CountsByGroup,
}


@pytest.fixture(autouse=True)
def _small_groups(monkeypatch):
    monkeypatch.setattr(offloading, "_GROUP_SIZE", 3000)


@pytest.fixture
def _bitsandbytes(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "kernels", None)  # with it, the import fetches a kernel from the hub
        pytest.importorskip("bitsandbytes")


def learner_with(optimizer, device, *, offloaded, model=None, bf16=True):
    learner = Learner(model or tiny_model(tie_word_embeddings=True), device=device, bf16=bf16, layout="rows")
    if offloaded:
        learner.offload_optimizer()
    learner.optimizer = optimizer(learner.model.parameters(), lr=1e-2)
    return learner


def train(learner, steps=1):
    for _ in range(steps):
        learner.forward_backward(forest(0)[:2], CrossEntropy())
        learner.optim_step(max_grad_norm=1.0)
    return flat_weights(learner.model)


def places(learner):
    """Whether the masters are on the host, and whether the large tensors of the state are."""
    state = [each for entry in learner.optimizer.state.values() for each in entry.values() if torch.is_tensor(each)]
    return set(map(is_on_host, learner.model.parameters())), {is_on_host(t) for t in state if t.numel() > 1024}


def check_updates_and_resumes(optimizer, device, folder):
    resident, offloaded = (learner_with(optimizer, device, offloaded=each) for each in (False, True))
    assert torch.equal(train(resident, 2), train(offloaded, 2))
    resident.save(folder / "resident", optimizer=True)
    offloaded.save(folder / "offloaded", optimizer=True)
    expected = train(resident)
    assert torch.equal(train(offloaded), expected)
    for learner, saved in [(resident, "offloaded"), (offloaded, "resident")]:
        learner.load(folder / saved)
        assert places(learner) == ({learner.is_offloaded}, {learner.is_offloaded})
        assert torch.equal(train(learner), expected)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_updates_are_equal_and_either_resumes_the_other(name, device, tmp_path):
    check_updates_and_resumes(OPTIMIZERS[name], device, tmp_path)


@pytest.mark.usefixtures("_bitsandbytes")
def test_so_they_are_with_quantized_moments(device, tmp_path):
    from bitsandbytes.optim import AdamW8bit

    check_updates_and_resumes(partial(AdamW8bit, min_8bit_size=1500), device, tmp_path)


@pytest.mark.parametrize("bf16", [True, False])
def test_it_may_start_in_the_middle_of_a_step_and_leaves_masters_that_are_computed_with(bf16, device):
    resident, late = (learner_with(AdamW, device, offloaded=False, bf16=bf16) for _ in range(2))
    train(late)
    late.forward_backward(forest(0)[:2], CrossEntropy())
    late.offload_optimizer()
    addresses = [parameter.data_ptr() for parameter in late.model.parameters()]
    assert places(late) == ({bf16}, {True})
    late.offload_optimizer()
    late.optim_step(max_grad_norm=1.0)
    assert torch.equal(train(late), train(resident, 3))
    assert addresses == [parameter.data_ptr() for parameter in late.model.parameters()]


def test_a_parameter_that_is_unfrozen_later_moves_too(device):
    model = get_peft_model(tiny_model().bfloat16(), LoraConfig())
    learner = learner_with(AdamW, device, offloaded=True, model=model)
    assert not is_on_host(model.lm_head.weight)
    model.lm_head.requires_grad_()
    learner.refresh()
    train(learner)
    assert is_on_host(model.lm_head.weight)
    assert is_on_host(learner.optimizer.state[model.lm_head.weight]["exp_avg"])


def test_hooks_and_the_scheduler_see_one_step_of_whole_groups(device, recwarn):
    learner, seen = learner_with(AdamW, device, offloaded=True), []
    optimizer, groups = learner.optimizer, learner.optimizer.param_groups
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer.register_step_pre_hook(lambda *_: optimizer.param_groups[0].update(lr=0.0))
    optimizer.register_step_post_hook(lambda *_: seen.append(optimizer.param_groups is groups))
    before = flat_weights(learner.model)
    assert torch.equal(train(learner), before)
    scheduler.step()
    assert (seen, groups[0]["lr"]) == ([True], 0.0)
    assert not [each for each in recwarn if "lr_scheduler" in str(each.message)]
    assert {type(state) for state in optimizer.state.values()} == {dict}


def test_state_that_is_a_view_stays_one_with_a_warning(device, caplog):
    learner = learner_with(SGD, device, offloaded=False)
    flat = torch.zeros(4096, device=device)
    learner.optimizer.state[learner.model.lm_head.weight]["part"] = part = flat[2048:]
    learner.offload_optimizer()
    flat += 1
    assert part.all()
    assert "cannot be offloaded" in caplog.text


def test_a_moved_tensor_keeps_its_numbers_and_strides_and_a_view_outlives_it(device):
    tensor = torch.arange(24, device=device).bfloat16().reshape(2, 3, 4).permute(2, 0, 1)
    expected, strides = tensor.cpu().clone(), tensor.stride()
    move_to_host(tensor)
    view = view_on_cpu(tensor[1:])
    tensor += 1
    assert (tensor.stride(), tensor.device.type) == (strides, device)
    assert torch.equal(tensor.cpu(), expected + 1)
    del tensor
    assert torch.equal(view, expected[1:] + 1)
