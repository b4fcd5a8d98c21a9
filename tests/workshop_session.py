"""What some clients do in a workshop, to compare several ranks with one."""

import numpy as np
import pytest
import torch

from burnish.distributed.world import world
from burnish.errors import InputError
from burnish.model.parallel.shards import local
from burnish.sequence import Sequence
from burnish.server import followers
from burnish.server.workshop import Adam, Lora

OPTIONS = {"device": "cpu", "bf16": False, "micro_batch_tokens": 16}


def data(weight=1.0):
    rows = [np.random.default_rng(length).integers(64, size=length) for length in (9, 3, 14, 12, 5)]
    return [Sequence.from_completion(r[:1], r[1:]).with_columns(weights=np.full(len(r) - 1, weight)) for r in rows]


def session(workshop, folder):
    """Two clients, of which one makes mistakes and is then resumed."""

    def step(name):
        logprobs, _ = workshop.run(name, data(), "cross_entropy", {}, learn=True)
        with pytest.raises(InputError, match="not finite"):
            workshop.run(name, data(1e38), "cross_entropy", {}, learn=True)
        workshop.run(name, data()[:1], "cross_entropy", {}, learn=True)
        for continues in (False, True):
            workshop.run(name, data(5), "cross_entropy", {}, learn=True, continues=continues)
        workshop.take_back(name)
        workshop.step(name, Adam(0.01, eps=1e-3, grad_clip_norm=1))
        return logprobs

    workshop.create("a", Lora(3, seed=0))
    workshop.create("b", Lora(2, seed=1, train_mlp=False))
    step("a")
    step("b")
    workshop.save("a", folder, optimizer=True)
    with pytest.raises(InputError, match="no model 'c'"):
        step("c")
    workshop.load("c", folder, optimizer=True)
    logprobs = step("a")
    step("c")
    tensors = {name: workshop.adapter(name).tensors for name in "abc"}
    torch.testing.assert_close(tensors["c"], tensors["a"], atol=0, rtol=0)
    workshop.release("a")
    with torch.no_grad():
        return logprobs, tensors, workshop.base().model(torch.tensor([[1, 2]])).logits


def on_all_ranks(workshop, folder, computing):
    """The first rank leads the session. On each, the frozen weights in `computing(tenant)` must be shared."""
    ranks, found = followers.Ranks([workshop]), None
    if world().is_first:
        found = session(ranks.workshops[workshop.name], folder)
        ranks.stop()
    else:
        ranks.follow()
    one, other = (
        [local(p).data_ptr() for p in computing(tenant).parameters() if not p.requires_grad]
        for tenant in workshop._tenants.values()
    )
    assert one and one == other
    return found
