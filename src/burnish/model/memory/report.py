"""Says what a plan is, or why there is none."""

import math
from dataclasses import replace

from burnish.errors import InputError
from burnish.model.memory.planner import HOST_SHARE, Plan, Planner
from burnish.model.memory.sizes import ModelSize

_GIB = 2**30


def describe_plan(plan: Plan) -> str:
    planner, size, savings = plan.planner, plan.planner.size, plan.savings
    choices = [f"up to {plan.largest:,} tokens at a time"]
    if size.is_sharded:
        choices.append("the weights sharded")
    if savings.recomputed:
        choices.append(f"{savings.recomputed} of {size.num_layers} layers recomputed")
    if offloaded := ["the optimizer"] * planner.offloaded + ["the layers' inputs"] * savings.offloaded:
        choices.append(f"{' and '.join(offloaded)} on the host ({_gib(plan.host)})")
    if savings.mlp_tile:
        choices.append("the MLPs in tiles")
    if not plan.fits:
        choices.append("which may not fit")
    return f"Memory plan: a peak of {plan.peak / _GIB:.1f} of {_gib(planner.machine.capacity)}, " + ", ".join(choices)


def require_room(planner: Planner, name: str) -> None:
    """Refuse a run that no saving makes fit, and say what would. Nothing that changes the result is chosen unasked."""
    machine, size, work = planner.machine, planner.size, planner.workload
    if (least := planner.least_peak()) <= (capacity := machine.capacity + machine.reclaimable):
        return
    device = "the GPU" if machine.device_type == "cuda" else "this machine"
    what = "Training it" if work.trains else "Evaluating it"
    if work.longest > 1:
        what += f" on an example of {work.longest:,} tokens"
    if work.others:
        what += ", beside the run's other models,"
    peaks = {how: other.least_peak() for how, other in _alternatives(planner)}
    others = [f"{_gib(peak)} {how}" for how, peak in peaks.items() if peak < 0.98 * least]
    remedy = f" It would take {'; '.join(others)}." if others else ""
    if machine.device_type == "cuda" and not size.bits and not size.is_sharded:
        remedy += " Several GPUs would share the weights: start a process for each, with --num_processes or torchrun."
    if size.trains_layers and work.trains and work.stepped == math.inf:
        remedy += " To freeze a part of the model first, load it yourself and give the trainer that object."
    raise InputError(
        f"{name or 'The model'} does not fit in memory. {what} takes at least {_gib(least)}, and {device} has "
        f"{_gib(capacity)}.{remedy or ' Use a smaller model, or more memory.'}"
    )


def _alternatives(planner: Planner) -> list[tuple[str, Planner]]:
    size, work, machine = planner.size, planner.workload, planner.machine

    def resized(other: ModelSize) -> Planner:
        return replace(planner, size=other, held=planner.held + other.weight_bytes - size.weight_bytes)

    found = []
    if turned_off := [name for name, value in vars(planner.options).items() if value is False and name != "compile"]:
        options = replace(planner.options, **dict.fromkeys(turned_off))
        found.append((f"with {' and '.join(turned_off)} unset", replace(planner, options=options)))
    if machine.device_type == "cuda":
        larger = replace(planner, machine=replace(machine, host=math.inf))
        needed = larger.plan().host / HOST_SHARE
        found.append((f"with {_gib(needed)} free on the host, which has {_gib(machine.host)}", larger))
    adapted = size.with_lora() if size.trains_layers else size
    if size.trains_layers:
        found.append(("with LoRA (--use_peft)", resized(adapted)))
    if not size.bits and not size.is_sharded:
        found.append(("with LoRA in 4 bits (--use_peft --load_in_4bit)", resized(adapted.quantized(4))))
    if size.trains_layers:
        smaller = replace(planner, workload=replace(work, optimizer="adamw_8bit"))
        found.append(("with an 8-bit optimizer (--optim adamw_8bit)", smaller))
    if work.longest > 2048:
        shorter = replace(work, longest=work.longest // 2, shortest=1)
        found.append((f"on {shorter.longest:,} tokens", replace(planner, workload=shorter)))
    return found


def _gib(size: float) -> str:
    return f"{size / _GIB:.1f} GiB"
