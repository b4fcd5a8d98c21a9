import pytest
import torch

from burnish.model.weights import ShardedWeights, Weights


@pytest.mark.parametrize(
    "hold", [lambda model: Weights(model, torch.float32), ShardedWeights], ids=["whole", "sharded"]
)
def test_each_micro_batch_counts_once_in_the_gradient(hold):
    model = torch.nn.Linear(1, 1, bias=False)
    weights = hold(model)
    for value in (1.0, 2.0):
        with weights.using("policy"):
            model(torch.tensor([value])).backward()
    assert model.weight.grad.item() == 3.0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gradient_is_with_its_master_and_nowhere_else_before_the_backward_pass_goes_on(dtype):
    model, seen = torch.nn.Sequential(*(torch.nn.Linear(1, 1, bias=False) for _ in range(2))), []
    master, weights = model[1].weight, Weights(model, dtype)
    with weights.using("policy"):
        working, middle = model[1].weight, model[0](torch.ones(1, dtype=dtype))
        middle.grad_fn.register_hook(lambda *_: seen.append((working.grad, master.grad.dtype, master.grad.item())))
        model[1](middle).backward()
    assert seen == [(None, torch.float32, middle.item())]
    assert len(weights.with_working_copies) == (0 if dtype == torch.float32 else 2)


def test_a_gradient_that_is_added_in_pieces_is_added_whole(monkeypatch):
    monkeypatch.setattr("burnish.model.weights._ADDED_AT_ONCE", 8)
    model = torch.nn.Linear(3, 5, bias=False)
    weights, scales = Weights(model, torch.bfloat16), torch.arange(15.0).view(5, 3)
    with weights.using("policy"):
        for _ in range(2):
            (model.weight * scales).sum().backward()
    assert torch.equal(model.weight.grad, 2 * scales)
