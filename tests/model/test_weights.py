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
        weights.commit_gradients()
    assert model.weight.grad.item() == 3.0
