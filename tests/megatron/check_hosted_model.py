"""A hosted model on real megatron-core, against the torch learner in one process."""

import runpy
from pathlib import Path

import pytest
import torch
from hosted_clients import OPTIONS, on_all_ranks, run_clients
from ranks import on_ranks
from tiny import tiny_model

from burnish import Parallel
from burnish.server.hosted_model import HostedModel


@pytest.mark.parametrize("division", ["tensor", "pipeline"])
def test_two_ranks_give_what_one_does_on_one_copy_of_the_base(tmp_path, division):
    base = str(tmp_path / "base")
    tiny_model(tie_word_embeddings=True).save_pretrained(base)

    def work():
        runpy.run_path(str(Path(__file__).with_name("shimmed.py")))["install"]()
        hosted = HostedModel(base, OPTIONS | {"parallel": Parallel(engine="megatron", **{division: 2})})
        return on_all_ranks(hosted, tmp_path / "two", lambda learner: learner.policy.gpt)

    found = on_ranks(2, work, seconds=200)[0]
    torch.testing.assert_close(found, run_clients(HostedModel(base, OPTIONS), tmp_path / "one"), atol=1e-4, rtol=0)
