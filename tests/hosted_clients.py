"""What some clients do with a hosted model, to compare several ranks with one."""

import numpy as np
import pytest
import torch

from burnish.distributed.world import world
from burnish.errors import InputError
from burnish.learner.adapters import Adam
from burnish.model.lora import Lora
from burnish.model.parallel.shards import local
from burnish.sequence import Sequence
from burnish.server import hosted_model

OPTIONS = {"device": "cpu", "bf16": False, "micro_batch_tokens": 16}


def data(weight=1.0):
    rows = [np.random.default_rng(length).integers(64, size=length) for length in (9, 3, 14, 12, 5)]
    return [Sequence.from_completion(r[:1], r[1:]).with_columns(weights=np.full(len(r) - 1, weight)) for r in rows]


def run_clients(hosted, folder):
    """Two clients, of which one makes mistakes and is then resumed."""

    def step(name):
        logprobs, _ = hosted.run(name, data(), "cross_entropy", {}, learn=True)
        with pytest.raises(InputError, match="not finite"):
            hosted.run(name, data(1e38), "cross_entropy", {}, learn=True)
        hosted.run(name, data()[:1], "cross_entropy", {}, learn=True)
        for continues in (False, True):
            hosted.run(name, data(5), "cross_entropy", {}, learn=True, continues=continues)
        hosted.undo_batch(name)
        hosted.step(name, Adam(0.01, eps=1e-3, grad_clip_norm=1))
        return logprobs

    hosted.create("a", Lora(3, seed=0))
    hosted.create("b", Lora(2, seed=1, train_mlp=False))
    step("a")
    step("b")
    hosted.save("a", folder, optimizer=True)
    with pytest.raises(InputError, match="no model 'c'"):
        step("c")
    hosted.load("c", folder, optimizer=True)
    logprobs = step("a")
    step("c")
    tensors = {name: hosted.adapter(name).tensors for name in "abc"}
    torch.testing.assert_close(tensors["c"], tensors["a"], atol=0, rtol=0)
    hosted.release("a")
    with torch.no_grad():
        return logprobs, tensors, hosted.base().model(torch.tensor([[1, 2]])).logits


def on_all_ranks(hosted, folder, computing):
    """The first rank runs the clients. On each, the frozen weights in `computing(learner)` must be shared."""
    ranks, found = hosted_model.RankGroup([hosted]), None
    if world().is_first:
        found = run_clients(ranks.hosted_models[hosted.name], folder)
        ranks.stop()
    else:
        ranks.follow()
    one, other = (
        [local(p).data_ptr() for p in computing(learner).parameters() if not p.requires_grad]
        for learner in hosted._learners.values()
    )
    assert one and one == other
    return found
