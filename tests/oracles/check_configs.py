"""The fields, signatures and methods of the trainers that TRL has removed, against releases that had them."""

import inspect

import pytest
from old_trl import in_old_trl
from trl_surface import REMOVED, assert_overrides_are_refused, differing, surface

# These choose themselves, have no effect, or have the default that TRL has since given them.
OWN_DEFAULTS = {
    "gradient_checkpointing",
    "torch_compile",
    "fp16",
    "activation_offloading",
    "max_length",
    "pad_to_multiple_of",
    "remove_unused_columns",
    "router_aux_loss_coef",
}


@pytest.mark.parametrize("method", REMOVED)
def test_a_call_written_for_the_old_release_works(method):
    ours, theirs = surface(method, "burnish"), in_old_trl(REMOVED[method][1], surface, method)
    # At TRL's temperature of 1, SSD has an expected gradient of zero.
    deliberate = {"temperature"} if method == "SSD" else set()
    assert differing(ours["defaults"], theirs["defaults"]) - OWN_DEFAULTS == deliberate
    shared = [parameter for parameter in ours["signature"] if parameter[2] != inspect.Parameter.KEYWORD_ONLY]
    for (name, default, kind), trls in zip(shared, theirs["signature"], strict=True):
        assert trls in [(name, default, kind), (name, inspect.Parameter.empty, kind)]
    assert_overrides_are_refused(method, theirs["methods"])
