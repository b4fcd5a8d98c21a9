from datetime import timedelta

import pytest
import torch
from ranks import on_ranks
from tiny import tiny_model
from workshop_session import OPTIONS, on_all_ranks, session

from burnish.distributed.mesh import Parallel
from burnish.distributed.world import world
from burnish.server import followers
from burnish.server.workshop import Workshop


@pytest.mark.parametrize("parallel", [Parallel(shard=True), Parallel(shard=False), Parallel(tensor=2)])
def test_two_ranks_give_what_one_does_on_one_copy_of_the_base(tmp_path, parallel):
    base = str(tmp_path / "base")
    tiny_model(tie_word_embeddings=True).save_pretrained(base)

    def work():
        workshop = Workshop(base, OPTIONS | {"parallel": parallel})
        return on_all_ranks(workshop, tmp_path / "two", lambda tenant: tenant.model)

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
