"""DPPO and GFPO against the last releases of TRL that had them: the same update, logs, defaults and signatures."""

import dataclasses
import importlib
import inspect

import pytest
from digits import assert_same, build, replaying, save_digits, train, watch
from old_trl import in_old_trl

import burnish

LIMITS = {"binary_tv": 0.002, "binary_kl": 2e-5, "topk_tv": 0.01, "topk_kl": 3e-4}
DPPO = [
    {"divergence_type": name, "epsilon": limit, "epsilon_high": 1.5 * limit, "num_iterations": 2}
    | ({"divergence_topk": 4} if "topk" in name else {"clip_ratio_c": 1.01, "beta": 0.3})
    for name, limit in LIMITS.items()
]
GFPO = [{"num_remains_in_group": 2}, {"num_remains_in_group": 3, "loss_type": "grpo", "beta": 0.3, "num_iterations": 2}]


def lowest_rewards(group_completions, group_rewards):
    """It ignores the text, since TRL hands over the wrong one for every group but the first."""
    return [[-float(reward) for reward in group] for group in group_rewards]


def surface(library, method):
    config, trainer = getattr(library, f"{method}Config"), getattr(library, f"{method}Trainer")
    fields = [field for field in dataclasses.fields(config) if field.default is not dataclasses.MISSING]
    return {field.name: field.default for field in fields}, list(inspect.signature(trainer).parameters)


def in_trl(method, folder, cases, samples):
    library, results = importlib.import_module(f"trl.experimental.{method.lower()}"), []
    arguments = {"group_filter_func": lowest_rewards} if method == "GFPO" else {}
    for options, sampled in zip(cases, samples, strict=True):
        with replaying(sampled):
            results.append(train(build(library, method, folder, options, **arguments)))
    return results, surface(library, method)


@pytest.mark.parametrize(
    ("method", "release", "cases", "arguments"),
    [("DPPO", "1.8.0", DPPO, {}), ("GFPO", "1.7.1", GFPO, {"group_filter_func": lowest_rewards})],
)
def test_a_variant_is_trls(method, release, cases, arguments, tmp_path):
    folder = save_digits(tmp_path)
    runs = [watch(build(burnish, method, folder, options, **arguments)) for options in cases]
    results, (defaults, signature) = in_old_trl(release, in_trl, method, folder, cases, [r.sampled for r in runs])
    for ours, (update, logs) in zip(runs, results, strict=True):
        assert_same(ours, update, logs, ["clip_ratio/low_min", "clip_ratio/high_max"])  # then taken over ranks
        assert method != "DPPO" or 0 < ours.logs[1]["mask_ratio/overall_mean"] < 1
    our_defaults, our_signature = surface(burnish, method)
    different = {name for name, value in defaults.items() if our_defaults[name] != value}
    choose_themselves = {"fp16", "gradient_checkpointing", "torch_compile"}
    assert different == {*choose_themselves, "pad_to_multiple_of", "router_aux_loss_coef"}
    assert our_signature[: len(signature)] == signature
