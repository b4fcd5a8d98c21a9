"""The least time that a step could take on this hardware: its matrix products, and decoding's reads of memory."""

import time
from statistics import fmean

import torch


def best_seconds(work, device, tries=6):
    """The best of several tries."""
    times = []
    for _ in range(tries):
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def rates(device, dtype):
    """Operations per second in a large matrix product, and bytes per second in a large read."""
    side = 8192 if device.type == "cuda" else 2048
    matrix, block = torch.randn(side, side, device=device, dtype=dtype), torch.ones(2**27, device=device)
    return 2 * side**3 / best_seconds(lambda: matrix @ matrix, device), block.nbytes / best_seconds(block.sum, device)


def copy_rate(device):
    """Bytes per second in a large copy, counting those read and those written."""
    source, target = torch.ones(2, 2**28 if device.type == "cuda" else 2**25, device=device)
    return 2 * source.nbytes / best_seconds(lambda: target.copy_(source), device)


def cache_bytes(policy):
    """Of one token's keys and values."""
    return (
        sum(spec.heads * (spec.key_size + spec.value_size) for spec in policy.capabilities.attention)
        * policy.dtype.itemsize
    )


def decode_bytes(policy, cached):
    """What a decoding step must read: the weights, and the keys and values of `cached` tokens."""
    weights = sum(parameter.numel() for parameter in policy.model.parameters()) * policy.dtype.itemsize
    return weights + cached * cache_bytes(policy)


def decode_floor(policy, work, bandwidth):
    """Seconds to read the weights and the live cache once for each new token, a group's prompt counted once."""
    return work["longest"] * decode_bytes(policy, work["computed"] - work["targets"] / 2) / bandwidth


def step_floor(workload, policy, work):
    """`work` has each step's distinct tokens, targets and longest completion. Attention is left out."""
    flops, bandwidth = rates(policy.device, policy.dtype)
    head = policy.model.get_output_embeddings().weight.numel()
    body = sum(parameter.numel() for layer in policy.layers for parameter in layer.parameters())
    mean = {name: fmean(step[name] for step in work) for name in work[0]}
    forward = 2 * (body * mean["computed"] + head * mean["targets"]) / flops
    found = {"gflops": flops / 1e9, "floor_s": forward * workload.passes}
    if workload.samples:
        found["decode_floor_s"] = decode_floor(policy, mean, bandwidth)
        found["floor_s"] += max(forward, found["decode_floor_s"])
    return found
