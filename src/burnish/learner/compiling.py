"""Switches a policy to compiled kernels, once they have matched the plain ones on this model and this machine.

If they do not match as a whole, the attention, the layers and the head are tried in turn, and each that works is kept.
All ranks end up with the same kernels.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from burnish.distributed.mesh import Mesh
from burnish.kernels.head import score
from burnish.kernels.selection import PLAIN, Kernels, disagreement, require_close, select_fast_path, tolerance
from burnish.model.layers import ActivationSavings
from burnish.model.parallel.shards import local
from burnish.model.policy import Policy, Scored
from burnish.objectives.loss import Head
from burnish.runtime.logs import log
from burnish.sequence import Sequence

TRIAL_TOKENS = 1280  # twice those of a trial, since a plain layer keeps up to twice what a compiled one does
_Probed = tuple[Tensor, Tensor]  # logprobs and gradients


def compile_if_correct(
    policy: Policy, mesh: Mesh, savings: ActivationSavings, *, dropout: bool, router_loss: bool
) -> None:
    """Set `policy.kernels`. The trials run under `savings`, which must be enough for `TRIAL_TOKENS`."""
    if mesh.parallel.tensor > 1 or mesh.parallel.engine == "megatron":
        log.info("Layers that are split over ranks, or run by Megatron, are not compiled.")
        return
    log.info("Compiling, which takes about a minute the first time.")
    probe = partial(_probe, policy, savings, dropout, router_loss)
    expected, again = probe(policy.kernels), probe(policy.kernels)

    def verify(kernels: Kernels) -> None:
        for what, fast, plain, other in zip(("logprobs", "gradients"), probe(kernels), expected, again, strict=True):
            limit = tolerance(policy.dtype) + 2 * disagreement(other, plain)  # the second term is dropout
            require_close(f"the {what}", fast, plain, limit)

    def rehearse(kernels: Kernels) -> None:
        with policy.weights.without_collectives():
            probe(kernels, last=False)

    select = partial(select_fast_path, verify=verify, world=mesh.world, rehearse=rehearse if policy.sharded else None)

    def adopt(kernels: Kernels, message: str | None = None) -> bool:
        policy.kernels = select(lambda: kernels, plain=policy.kernels, message=message)
        policy.weights.clear_gradients()
        return policy.kernels is kernels

    # In rows, a model's own token mixing may loop over lengths in Python, and would compile anew for each.
    whole = compiled_kernels([] if policy.layout == "rows" else policy.layers, policy.device)
    parts = _separate_parts(whole)
    if any(adopt(replace(whole, **fields)) for fields in parts.get("attention", [{}])):
        return
    for part, (*faster, slowest) in parts.items():
        if not any(adopt(replace(policy.kernels, **fields)) for fields in faster):
            message = f"The model's {part} will run uncompiled, so training is slower: {{reason}}"
            adopt(replace(policy.kernels, **slowest), message)


def compiled_kernels(layers: list[nn.Module], device: torch.device) -> Kernels:
    """Compile the head and each layer, for any length. Layers of one class share their code, so it is built once."""
    forwards = {layer: torch.compile(layer.forward, dynamic=True) for layer in filter(_keeps_its_classes, layers)}
    if len(forwards) < len(layers):
        log.info("Layers with an adapter on their experts are not compiled.")
    scorer = torch.compile(score, dynamic=True)
    # FlexAttention has no backward pass on a CPU, and Triton uses no tensor cores of cards before Ampere, such as a T4.
    if device.type == "cpu" or torch.cuda.get_device_capability(device) < (8, 0):
        return Kernels(forwards=forwards, scorer=scorer)
    from burnish.kernels import flex

    return Kernels(flex.FlexAttention, flex.padded_length, forwards, scorer)


def _separate_parts(kernels: Kernels) -> dict[str, list[dict[str, Any]]]:
    """List each compiled part by name, with the fields that turn it on. Of several ways, the fastest comes first."""
    parts: dict[str, list[dict[str, Any]]] = {}
    if kernels.attention is not PLAIN.attention:
        from burnish.kernels.flex import SmallBlockFlexAttention

        kinds = kernels.attention, SmallBlockFlexAttention
        parts["attention"] = [{"attention": kind, "length": kernels.length} for kind in kinds]
    if kernels.forwards:
        parts["layers"] = [{"forwards": kernels.forwards}]
    if kernels.scorer is not PLAIN.scorer:
        parts["head"] = [{"scorer": kernels.scorer}]
    return parts


def _keeps_its_classes(layer: nn.Module) -> bool:
    """LoRA on `target_parameters` gives a module a new class in every call, each of which would be compiled anew."""
    return not any(type(module).__name__ == "ParamWrapper" for module in layer.modules())


@torch.enable_grad()
def _probe(
    policy: Policy, savings: ActivationSavings, dropout: bool, router_loss: bool, kernels: Kernels, *, last: bool = True
) -> _Probed:
    """Switch to `kernels`, and return the logprobs of a tree of several blocks, and a sample of the gradient."""
    policy.kernels, rng = kernels, np.random.default_rng(0)
    length = min(300, (policy.max_positions or 600) // 2)
    prefix, *branches = rng.integers(policy.vocab_size, size=(4, length))
    sequences = [Sequence.from_completion(prefix, branch[: length // 4 + 1]) for branch in branches[:2]]
    sequences.append(Sequence.from_completion(branches[2][:1], prefix[: length // 2]))
    with policy.running(dropout=dropout):
        scored = policy.score(sequences, Head(entropy=True), savings=savings, router_loss=router_loss)
        logprobs = _output(scored)
        policy.backward(logprobs.mean() + (0 if scored.router_loss is None else scored.router_loss), last=last)
    gradients = [local(p.grad).flatten()[:4096].clone() for p in policy.weights.masters if p.grad is not None]
    policy.weights.clear_gradients()
    with policy.running(), torch.no_grad():  # as a reference runs, which is compiled apart
        logprobs = torch.cat([logprobs.detach(), _output(policy.score(sequences, Head(), router_loss=router_loss))])
    return logprobs - logprobs.mean(), torch.cat(gradients or [torch.empty(0)])


def _output(scored: Scored) -> Tensor:
    return scored.scores.logprobs if scored.scores.values is None else scored.scores.values
