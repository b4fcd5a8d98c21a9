"""Sums gradients over the ranks, for `forward_backward`, and clips them, for `optim_step`."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from burnish.distributed.mesh import Mesh
from burnish.model.parallel.shards import local, num_parts, sum_over
from burnish.model.policy import Policy

_ASIDE_SHARE = 0.1  # of the spare memory, which the gradient of earlier calls may take while it is set aside


@contextmanager
def summed(policy: Policy, mesh: Mesh) -> Iterator[None]:
    """Add to the masters of every rank the gradient of all ranks' backward passes within this, or none of it."""
    with policy.weights.taking_gradients(policy.device, _ASIDE_SHARE * policy.spare_memory):
        yield
        _sum_over_ranks(policy, mesh)


def _sum_over_ranks(policy: Policy, mesh: Mesh) -> None:
    """Add up over ranks what FSDP2 has not."""
    ranks = mesh.world
    if policy.sharded:
        masters = policy.partial
        group = mesh.devices(policy.device)["tensor"].get_group() if masters else None
    else:
        masters = policy.weights.masters if ranks.size > 1 else []
        group = ranks.group_for(policy.device)
    if not masters:
        return
    # A parameter that no rank used keeps no gradient, so that the optimizer leaves it alone, as in one process.
    used = map(any, zip(*ranks.gather([master.grad is not None for master in masters]), strict=True))
    gradients = []
    for master, is_used in zip(masters, used, strict=True):
        if is_used:
            master.grad = torch.zeros_like(master) if master.grad is None else master.grad
            gradients.append(local(master.grad))
    sum_over(gradients, group, policy.device)


@torch.no_grad()
def unscale(masters: list[nn.Parameter], scale: float) -> bool:
    """Undo a loss scale, and tell whether this rank's part of the gradient is finite."""
    if not (gradients := [local(master.grad) for master in masters if master.grad is not None]):
        return True
    torch._foreach_mul_(gradients, 1 / scale)
    return math.isfinite(nn.utils.get_total_norm(gradients))


def total_norm(policy: Policy, mesh: Mesh) -> Tensor:
    gradients = [master.grad for master in policy.weights.masters if master.grad is not None]
    if not policy.sharded:
        return nn.utils.get_total_norm(gradients)
    by_parts = defaultdict[int, list[Tensor]](list)
    for gradient in gradients:
        by_parts[num_parts(gradient)].append(local(gradient))
    square = sum(float(nn.utils.get_total_norm(alike)) ** 2 * parts for parts, alike in by_parts.items())
    return torch.tensor(sum(mesh.world.gather(square)) / mesh.world.size).sqrt()


@torch.no_grad()
def clip(masters: list[nn.Parameter], limit: float, norm: Tensor) -> None:
    """Scale the gradients as `clip_grad_norm_` does."""
    gradients = [local(master.grad) for master in masters if master.grad is not None]
    torch._foreach_mul_(gradients, (limit / (norm + 1e-6)).clamp(max=1).to(gradients[0].device))
