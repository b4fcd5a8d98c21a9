"""Switches a policy to compiled kernels, once they have matched the plain ones on this model and this machine.

If they do not match as a whole, the attention, the layers and the head are tried in turn, and each that works is kept.
All ranks end up with the same kernels.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from burnish.distributed.mesh import Mesh
from burnish.errors import first_line
from burnish.kernels.attention import Unsupported
from burnish.kernels.selection import Kernels, compiled_kernels, disagreement, separate_parts, tolerance
from burnish.model.parallel.shards import local
from burnish.model.parallel.weights import FsdpWeights
from burnish.model.policy import Policy, Scored
from burnish.objectives.loss import Head
from burnish.runtime.logs import log
from burnish.sequence import Sequence

_WORTH_COMPILING = 50_000_000  # parameters
_Probed = tuple[Tensor, Tensor]  # logprobs and gradients


def compile_if_correct(policy: Policy, asked: bool | None, mesh: Mesh, *, dropout: bool, router_loss: bool) -> None:
    large = sum(parameter.numel() for parameter in policy.model.parameters()) >= _WORTH_COMPILING
    if not (policy.device.type == "cuda" and large if asked is None else asked):
        return
    if mesh.parallel.tensor > 1 or mesh.parallel.engine == "megatron":
        log.info("Layers that are split over ranks, or run by Megatron, are not compiled.")
        return
    log.info("Compiling, which takes about a minute the first time.")
    expected, again = (_probe(policy, dropout, router_loss) for _ in range(2))

    def failure_on_any_rank(trial: Callable[[], object]) -> str | None:
        """`trial` must need no other rank, or those would wait for ever for one that has failed halfway."""
        failure = None
        try:
            trial()
        except Exception as error:  # compilers fail in many ways, and none of them should end a run
            failure = first_line(error) or type(error).__name__
        return next(filter(None, mesh.world.gather(failure)), None)

    def try_kernels(kernels: Kernels) -> str | None:
        """Switch to `kernels` if they work on every rank. Otherwise stay with the last that did, and say why."""
        before, policy.kernels = policy.kernels, kernels
        require_match = partial(_require_match, expected=expected, again=again, dtype=policy.dtype)
        if not policy.sharded:
            failure = failure_on_any_rank(lambda: require_match(_probe(policy, dropout, router_loss)))
        elif not (failure := failure_on_any_rank(partial(_rehearse, policy, dropout, router_loss))):
            failure = failure_on_any_rank(partial(require_match, _probe(policy, dropout, router_loss)))
        if failure:
            policy.kernels = before
            policy.weights.clear_gradients()
        return failure

    # In rows, a model's own token mixing may loop over lengths in Python, and would compile anew for each.
    whole = compiled_kernels([] if policy.layout == "rows" else policy.layers, policy.device)
    parts = separate_parts(whole)
    if any(try_kernels(replace(whole, **fields)) is None for fields in parts.get("attention", [{}])):
        return
    for part, ways in parts.items():
        for fields in ways:
            if (failure := try_kernels(replace(policy.kernels, **fields))) is None:
                break
        else:
            log.warning(f"The model's {part} will run uncompiled, so training is slower: {failure}")


def _require_match(found: _Probed, expected: _Probed, again: _Probed, dtype: torch.dtype) -> None:
    for what, fast, plain, other in zip(("logprobs", "gradients"), found, expected, again, strict=True):
        error = disagreement(fast, plain)
        if not error <= tolerance(dtype) + 2 * disagreement(other, plain):  # the second term is dropout
            raise Unsupported(f"the {what} are {error:.1%} off")


def _rehearse(policy: Policy, dropout: bool, router_loss: bool) -> None:
    """Have a sharded policy compile and launch every kernel of the probe, without a word with another rank."""
    assert isinstance(policy.weights, FsdpWeights)
    with policy.weights.alone():
        _probe(policy, dropout, router_loss, last=False)


@torch.enable_grad()
def _probe(policy: Policy, dropout: bool, router_loss: bool, *, last: bool = True) -> _Probed:
    """The logprobs of a small tree that spans several attention blocks, and a sample of their gradient."""
    rng = np.random.default_rng(0)
    length = min(300, (policy.max_positions or 600) // 2)
    prefix, *branches = rng.integers(policy.vocab_size, size=(4, length))
    sequences = [Sequence.from_completion(prefix, branch[: length // 4 + 1]) for branch in branches[:2]]
    sequences.append(Sequence.from_completion(branches[2][:1], prefix[: length // 2]))
    with policy.running(dropout=dropout):
        scored = policy.score(sequences, Head(entropy=True), router_loss=router_loss)
        logprobs = _output(scored)
        policy.backward(logprobs.mean() + (0 if scored.router_loss is None else scored.router_loss), last=last)
    gradients = [local(p.grad).flatten()[:4096].clone() for p in policy.weights.masters if p.grad is not None]
    policy.weights.clear_gradients()
    with policy.running(), torch.no_grad():  # as a reference runs, which is compiled apart
        logprobs = torch.cat([logprobs.detach(), _output(policy.score(sequences, Head(), router_loss=router_loss))])
    return logprobs - logprobs.mean(), torch.cat(gradients or [torch.empty(0)])


def _output(scored: Scored) -> Tensor:
    return scored.scores.logprobs if scored.scores.values is None else scored.scores.values
