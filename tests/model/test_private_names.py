"""Private names of torch and transformers that have no public equivalent. Some would fail silently if they went."""

import torch
from ranks import on_ranks
from tiny import tiny_model
from torch import nn
from transformers import PreTrainedModel

from burnish import Learner, Parallel
from burnish.model.parallel.shards import local
from burnish.model.weights import ParameterSlots, stays_in_fp32

GROUP = ["_all_gather_comm", "_reduce_scatter_comm", "_partial_reduce_output"]
PARAMETER = ["unsharded_accumulated_grad", "_unsharded_param"]


def test_parameters_are_swapped_in_every_place_that_holds_them():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = original = model[0].weight
    swaps = {original: nn.Parameter(torch.eye(2))}
    with ParameterSlots(model, swaps).filled_with(swaps):
        assert model[0].weight is model[1].weight is swaps[original]
    assert model[0].weight is model[1].weight is original


def test_transformers_names_the_parameters_that_stay_in_fp32():
    assert hasattr(PreTrainedModel, "_keep_in_fp32_modules_strict")
    model = tiny_model()
    model._keep_in_fp32_modules_strict = ["norm"]
    assert stays_in_fp32(model, "model.norm.weight") and not stays_in_fp32(model, "lm_head.weight")


def test_fsdp2_and_dtensor_have_the_state_that_is_read_and_reset():
    def work():
        weights = Learner(tiny_model(), bf16=False, parallel=Parallel(shard=True)).policy.weights
        state, [group, *_], master = weights._state, weights._groups, weights.masters[0]
        assert state._is_root and state._state_ctx.post_backward_final_callback_queued is False
        assert all(hasattr(group, name) for name in GROUP)
        assert all(hasattr(group.fsdp_params[0], name) for name in PARAMETER)
        assert local(master).data_ptr() == master.to_local().data_ptr()

    on_ranks(2, work)
