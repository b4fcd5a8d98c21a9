from datetime import timedelta

import numpy as np
import pytest
import torch
from ranks import on_ranks
from tiny import tiny_model

from burnish.errors import InputError
from burnish.model.mesh import Parallel
from burnish.model.shards import local
from burnish.sequence import Sequence
from burnish.server import followers
from burnish.server.workshop import Adam, Lora, Workshop
from burnish.world import world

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


@pytest.mark.parametrize("parallel", [Parallel(shard=True), Parallel(shard=False), Parallel(tensor=2)])
def test_two_ranks_give_what_one_does_on_one_copy_of_the_base(tmp_path, parallel):
    base = str(tmp_path / "base")
    tiny_model(tie_word_embeddings=True).save_pretrained(base)

    def work():
        workshop = Workshop(base, OPTIONS | {"parallel": parallel})
        ranks, found = followers.Ranks([workshop]), None
        if world().is_first:
            found = session(ranks.workshops[base], tmp_path / "two")
            ranks.stop()
        else:
            ranks.follow()
        one, other = (
            [local(p).data_ptr() for p in tenant.model.parameters() if not p.requires_grad]
            for tenant in workshop._tenants.values()
        )
        assert one == other
        return found

    found = on_ranks(2, work, seconds=100)[0]
    torch.testing.assert_close(found, session(Workshop(base, OPTIONS), tmp_path / "one"), atol=1e-4, rtol=0)


def test_a_rank_that_fails_alone_ends_instead_of_going_on_out_of_step(monkeypatch):
    monkeypatch.setattr(followers, "_FAILING", timedelta(seconds=1))
    monkeypatch.setattr(followers.alarm, "report", lambda *_: None)  # it would end the test's ranks too

    class Lopsided:
        name = "model"

        def release(self):
            if not world().is_first:
                raise MemoryError

    def work():
        ranks = followers.Ranks([Lopsided()])
        if world().is_first:
            ranks.workshops["model"].release()
        else:
            with pytest.raises(SystemExit):
                ranks.follow()
        world().barrier()

    on_ranks(2, work, seconds=30)
