from datetime import timedelta

import pytest
import torch
from hosted_clients import OPTIONS, on_all_ranks, run_clients
from ranks import on_ranks
from tiny import tiny_model

from burnish.distributed.mesh import Parallel
from burnish.distributed.world import world
from burnish.server import hosted_model
from burnish.server.hosted_model import HostedModel


@pytest.mark.parametrize("parallel", [Parallel(shard=True), Parallel(shard=False), Parallel(tensor=2)])
def test_two_ranks_give_what_one_does_on_one_copy_of_the_base(tmp_path, parallel):
    base = str(tmp_path / "base")
    tiny_model(tie_word_embeddings=True).save_pretrained(base)

    def work():
        hosted = HostedModel(base, OPTIONS | {"parallel": parallel})
        return on_all_ranks(hosted, tmp_path / "two", lambda learner: learner.model)

    found = on_ranks(2, work, seconds=100)[0]
    torch.testing.assert_close(found, run_clients(HostedModel(base, OPTIONS), tmp_path / "one"), atol=1e-4, rtol=0)


def test_a_rank_that_fails_alone_ends_instead_of_going_on_out_of_step(monkeypatch):
    monkeypatch.setattr(hosted_model, "_FAILURE_TIMEOUT", timedelta(seconds=1))
    monkeypatch.setattr(hosted_model.watchdog, "report", lambda *_: None)  # it would end the test's ranks too

    class Lopsided:
        name = "model"

        def release(self):
            if not world().is_first:
                raise MemoryError

    def work():
        ranks = hosted_model.RankGroup([Lopsided()])
        if world().is_first:
            ranks.hosted_models["model"].release()
        else:
            with pytest.raises(SystemExit):
                ranks.follow()
        world().barrier()

    on_ranks(2, work, seconds=30)
