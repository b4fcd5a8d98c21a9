"""Treats a tensor that is sharded over ranks and a plain one alike."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_BUCKET = 2**26  # numbers in one all-reduce


def is_spread(tensor: Tensor) -> bool:
    """Tell whether this is a DTensor. Importing that class would cost a single process a second."""
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Tensor:
    """Return this rank's shard itself. `to_local` would make a new view of it, which autograd records."""
    return tensor._local_tensor if is_spread(tensor) else tensor


def whole(tensor: Any, device: torch.device) -> Tensor:
    """Gather the tensor on every rank. An offloaded shard has to go to the device first."""
    return tensor.to(device).full_tensor() if is_spread(tensor) else tensor.to(device)


def fill(target: Any, source: Tensor) -> None:
    """Copy into the part of `target` that is here, from a whole tensor."""
    if not is_spread(target):
        target.copy_(source)
    elif local(target).numel():
        [box] = target.__create_chunk_list__()
        local(target).copy_(source[tuple(slice(at, at + n) for at, n in zip(box.offsets, box.sizes, strict=True))])


def num_parts(tensor: Any) -> int:
    """Count the different shards that the ranks hold."""
    if not is_spread(tensor):
        return 1
    return math.prod(
        n for n, how in zip(tensor.device_mesh.shape, tensor.placements, strict=True) if not how.is_replicate()
    )


def sum_over(tensors: Iterable[Tensor], group: Any, device: torch.device) -> None:
    """Add up each tensor over the group's ranks, in place, in a few large messages."""
    buckets: list[list[Tensor]] = []
    room = 0
    for tensor in tensors:
        if room < tensor.numel() or not buckets:
            buckets.append([])
            room = _BUCKET
        buckets[-1].append(tensor)
        room -= tensor.numel()
    for bucket in buckets:
        flat = torch.cat([tensor.flatten() for tensor in bucket]).to(device)
        dist.all_reduce(flat, group=group)
        for tensor, total in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
            tensor.copy_(total.view_as(tensor))
