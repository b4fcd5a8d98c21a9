"""SSD against the last release of TRL that has it."""

import dataclasses
import inspect

from old_trl import in_old_trl
from taught import TEXTS, assert_same, save_model, update, user

import burnish

CASES = [
    {"temperature": 0.6, "top_k": 10},
    {"temperature": 0.6, "filter_empty": False, "num_iterations": 2, "steps_per_generation": 1},
]


def updates(module, model):
    rows = [{"prompt": user(text)} for text in TEXTS]
    return [update(module, "SSD", model, rows, {"max_completion_length": 16} | case, {}, longest=16) for case in CASES]


def interface(library):
    fields = dataclasses.fields(library.SSDConfig)
    defaults = {f.name: f.default_factory() if f.default is dataclasses.MISSING else f.default for f in fields}
    return defaults, list(inspect.signature(library.SSDTrainer).parameters)


def oracle(model):
    from trl.experimental import ssd

    return updates(ssd.__name__, model), interface(ssd)


def test_ssd(tmp_path):
    model = save_model(tmp_path)
    theirs, (defaults, parameters) = in_old_trl("1.15.0", oracle, model)
    ours = updates("burnish", model)
    assert_same(ours[0], theirs[0], ["ssd/cross_entropy_loss", "ssd/active_sample_ratio"])
    assert 0 < ours[0][1][1]["ssd/active_sample_ratio"] < 1
    assert_same(ours[1], theirs[1], ["ssd/cross_entropy_loss"])
    own_defaults, own_parameters = interface(burnish)
    assert own_parameters == [*parameters, "tools", "rollout_func", "environment_factory"]
    differing = {name for name, default in defaults.items() if own_defaults[name] != default}
    assert differing - {"temperature"} <= {
        "gradient_checkpointing",
        "activation_checkpointing",
        "torch_compile",
        "fp16",
        "remove_unused_columns",
    }
