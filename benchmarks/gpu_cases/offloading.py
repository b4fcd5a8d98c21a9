"""Of the memory stage: with the masters and the optimizer's state on the host, updates are the same. What they cost."""

import time
from functools import partial
from importlib.util import find_spec
from statistics import median

import torch
import transformers
from random_models import random_model

from burnish import Learner
from burnish.model.memory.host import is_on_host
from burnish.objectives import CrossEntropy
from gpu_cases.case import Case, Skipped
from gpu_cases.reference import branching, learner_logprobs


def eight_bit(parameters, lr):
    if not find_spec("bitsandbytes"):
        raise Skipped("It needs bitsandbytes.")
    from bitsandbytes.optim import AdamW8bit

    return AdamW8bit(parameters, lr=lr)


OPTIMIZERS = {
    "adamw": partial(torch.optim.AdamW, fused=True),
    "foreach": partial(torch.optim.AdamW, foreach=True),
    "adafactor": partial(transformers.Adafactor, relative_step=False, scale_parameter=False),
    "8-bit": eight_bit,
}


def learner_for(check, optimizer, *, offloaded, **changes):
    learner = Learner(random_model("qwen3", small=check.small, **changes), bf16=True, compile=False)
    learner.optimizer = OPTIMIZERS[optimizer](learner.model.parameters(), lr=1e-4)
    if offloaded:
        learner.offload_optimizer()
    return learner


def seconds(action):
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    start = time.perf_counter()
    action()
    wait()
    return time.perf_counter() - start


def step_both(first, second):
    """With one gradient, since a backward pass on a GPU does not repeat bit for bit. Returns each update's time."""
    first.forward_backward(branching(first.model), CrossEntropy())
    for ours, theirs in zip(first.model.parameters(), second.model.parameters(), strict=True):
        theirs.grad = ours.grad.clone()
    return [seconds(partial(learner.optim_step, max_grad_norm=1.0)) for learner in (first, second)]


def num_different(first, second):
    pairs = zip(first.model.parameters(), second.model.parameters(), strict=True)
    return sum(int((ours != theirs).sum()) for ours, theirs in pairs)


def same_update(check, optimizer):
    resident, offloaded = (learner_for(check, optimizer, offloaded=each) for each in (False, True))
    sequences = branching(resident.model)
    before = learner_logprobs(resident, sequences)
    firsts, *laters = [step_both(resident, offloaded) for _ in range(4)]
    check.measure("masters_on_host", all(map(is_on_host, offloaded.model.parameters())), at_least=True)
    check.measure("different_weights", num_different(resident, offloaded), at_most=0)
    expected, found = (learner_logprobs(learner, sequences) for learner in (resident, offloaded))
    check.measure("change_by_update", float((expected - before).abs().max()), at_least=1e-3)
    check.measure("largest_logprob_error", float((expected - found).abs().max()), at_most=0)

    check.measure("parameters", resident.model.num_parameters())
    for index, name in enumerate(("resident", "offloaded")):
        check.measure(f"{name}_first_update_s", firsts[index])
        check.measure(f"{name}_update_s", median(times[index] for times in laters))


def resume(check):
    """A checkpoint that is saved while kernels still write to the host is whole, and loads under either plan."""
    shape = {"num_hidden_layers": 2, "vocab_size": 16384}
    offloaded, resident = (learner_for(check, "adamw", offloaded=each, **shape) for each in (True, False))
    offloaded.forward_backward(branching(offloaded.model), CrossEntropy())
    offloaded.optim_step()
    offloaded.save(check.folder / "saved", optimizer=True)
    resident.load(check.folder / "saved")
    step_both(offloaded, resident)
    check.measure("different_weights_once_resident", num_different(resident, offloaded), at_most=0)
    for learner in (resident, offloaded):
        learner.load(check.folder / "saved")
    step_both(offloaded, resident)
    check.measure("different_weights_once_offloaded", num_different(resident, offloaded), at_most=0)


CASES = {f"offloaded-{name}": Case(partial(same_update, optimizer=name)) for name in OPTIMIZERS}
CASES["offloaded-resume"] = Case(resume)
