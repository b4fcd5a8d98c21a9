"""Stage 3: whole training steps against TRL's, with the workloads and settings of `make bench`."""

import os
from functools import partial

from compare import baselines, in_new_process, trl_settings, trl_steps
from measure import measure

from gpu_cases.case import Case

LEADS = {"sft": 2.5, "dpo": 3, "grpo": 20}  # the least, over TRL's fastest setting that runs on the card


def ours(check, name):
    """Twice with the same new compiler caches: a first run on a machine, and a later one."""
    for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        os.environ[variable] = str(check.folder / variable)
    options = {"torch_compile": True} if check.small else {}  # a tiny model is not compiled by default
    cold = in_new_process(name, "burnish", options, small=check.small, warmup=1, steps=1)
    if "error" in cold:
        raise RuntimeError(cold["error"])
    warm = measure(name, "burnish", options, small=check.small)
    for key in ("step_s", "peak_gib", "floor_s", "slowest_s", "recompiles", "sampling"):
        check.measure(key, warm[key])
    check.measure("cold_start_s", cold["first_s"])
    check.measure("warm_start_s", warm["first_s"])


def theirs(check, name, label):
    options = trl_settings(name, check.small)[label]
    found = measure(name, "trl", options, small=check.small, **trl_steps(name))
    check.measure("step_s", found["step_s"])
    check.measure("peak_gib", found["peak_gib"])
    check.measure("options", options)


def lead(check, name):
    rivals = {label: f"{name}-trl-{label}" for label in trl_settings(name)}
    if waiting := [case for case in (name, *rivals.values()) if case not in check.others]:
        raise RuntimeError(f"These cases must run first: {', '.join(waiting)}.")
    finished = {label: check.others[case] for label, case in rivals.items() if check.others[case]}
    own, (script, fastest) = check.others[name], baselines(finished)
    if fastest is None:
        raise RuntimeError("No setting of TRL ran.")
    for what, label, least in [("fastest", fastest, LEADS[name]), ("same_script", script, None)]:
        if label:
            check.measure(f"lead_over_{what}", finished[label]["step_s"] / own["step_s"], at_least=least)
            check.measure(what, {"setting": label, "memory_over_trl": own["peak_gib"] / finished[label]["peak_gib"]})


CASES = {}
for name in LEADS:
    CASES[name] = Case(partial(ours, name=name), seconds=450)
    for label in trl_settings(name):
        CASES[f"{name}-trl-{label}"] = Case(partial(theirs, name=name, label=label), rival=True)
    CASES[f"{name}-lead"] = Case(partial(lead, name=name))
