"""An embedding's gradient is the same whether it is added by rows or as a whole table."""

import pytest
import torch
from tiny import tiny_model

from burnish import Learner, Sequence
from burnish.learner import micro_batches
from burnish.objectives import CrossEntropy


@pytest.mark.parametrize("tied", [False, True])
def test_adding_by_rows_gives_the_plain_gradient(tied, monkeypatch):
    def run():
        model = tiny_model(tie_word_embeddings=tied, pad_token_id=3)
        learner = Learner(model, bf16=True, device="cpu", micro_batch_tokens=8)
        rows = [Sequence.from_completion([first, 3, 5], [5, 7, 3, 9]).with_columns(weights=1) for first in (1, 2)]
        loss = learner.forward_backward(rows, CrossEntropy()).metrics["loss"]
        return loss, model.get_input_embeddings().weight.grad

    with torch.profiler.profile() as profile:
        loss, found = run()
    assert sum(event.name == "_RowWiseEmbeddingBackward" for event in profile.events()) == 2
    monkeypatch.setattr(micro_batches, "row_wise_forwards", lambda *_: {})
    same, expected = run()
    assert loss == same and (found - expected).norm() < 0.01 * expected.norm()
    assert tied or (found[5].any() and not found[3].any())
