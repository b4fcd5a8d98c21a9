"""An adapter's rows of the embeddings and the head give peft's values and gradients, without a copy of the table."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.trainable_tokens import TrainableTokensLayer
from plain import distance, forest, plain_gradient, plain_logprobs, take_gradient
from tiny import tiny_model

from burnish import Learner
from burnish.objectives import CrossEntropy

pytestmark = pytest.mark.device
IDS = list(range(40, 3, -2))


@pytest.mark.parametrize(
    ("architecture", "tied", "rows"),
    [
        ("llama", True, IDS),
        ("gemma3_text", True, IDS),  # which scales its embeddings
        ("llama", False, {"embed_tokens": IDS, "lm_head": IDS[:5]}),
    ],
)
def test_values_and_gradients_are_pefts(architecture, tied, rows, device, monkeypatch):
    config = LoraConfig(target_modules=["q_proj"], trainable_token_indices=rows)
    model = get_peft_model(tiny_model(architecture, tie_word_embeddings=tied), config).to(device)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    learner, sequences = Learner(copy.deepcopy(model), device=device, bf16=False), forest(0)
    logprobs = torch.cat([plain_logprobs(model, sequence) for sequence in sequences]).detach().cpu()
    gradient = plain_gradient(model, sequences)

    monkeypatch.delattr(TrainableTokensLayer, "get_merged_weights")
    assert distance(torch.cat([scores.logprobs for scores in learner.forward(sequences)]), logprobs) < 1e-5
    learner.forward_backward(sequences, CrossEntropy())
    assert distance(take_gradient(learner.model), gradient) < 1e-4
