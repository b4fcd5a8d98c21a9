"""A real model whose tokenizer has no pad token."""

import numpy as np
import torch
import transformers
from serving import PATIENCE, datum, logprobs, plain_logprobs, serving
from tinker import types
from tiny import BASE

TEXTS = ["The capital of Peru is Lima.", "The capital of Peru lies on the coast of the Pacific Ocean.", "Two words"]


def test_datums_of_uneven_length_score_as_in_the_plain_model_and_train(tmp_path):
    # The server runs offline, so these two fill the cache for it.
    model = transformers.AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    transformers.AutoTokenizer.from_pretrained(BASE)
    with serving(BASE, tmp_path) as server, server.client() as service:
        trainer = server.trainer(service)
        tokenizer = trainer.get_tokenizer()
        assert tokenizer.pad_token is None
        rows = [[*tokenizer.encode(text), tokenizer.eos_token_id] for text in TEXTS]
        data = [datum(tokens) for tokens in rows]
        first = trainer.forward_backward(data, "cross_entropy").result(PATIENCE)
        trainer.optim_step(types.AdamParams(learning_rate=1e-3)).result(PATIENCE)
        assert -np.concatenate(logprobs(trainer, data)).sum() < first.metrics["loss:sum"] - 1
    for tokens, output in zip(rows, first.loss_fn_outputs, strict=True):
        np.testing.assert_allclose(output["logprobs"].tolist(), plain_logprobs(model, tokens), atol=2e-4)
