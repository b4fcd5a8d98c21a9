"""Picks the way in which a policy's weights reach the servers, or says why there is none."""

from pathlib import Path
from typing import Any

from burnish.distributed.world import world
from burnish.errors import InputError
from burnish.model.load import base_model, has_adapter
from burnish.model.merging import adapted_modules
from burnish.model.policy import Policy
from burnish.model.saving import embeddings
from burnish.runtime.logs import log
from burnish.sampling.vllm.adapters import obstacle
from burnish.sampling.vllm.folders import AdapterShipper, WholeShipper
from burnish.sampling.vllm.nccl import NativeShipper
from burnish.sampling.vllm.weight_sender import WeightSender


def choose_shipper(policy: Policy, *, folder: Path, transfer: str) -> WeightSender:
    """All ranks call this together."""
    if transfer not in ("folder", "merged", "nccl"):
        raise InputError(f'weight_transfer={transfer!r} is unknown: make it "folder", "merged" or "nccl".')
    model = policy.unsharded_model
    if has_adapter(model):
        reason = obstacle(model) if transfer == "folder" else f"vllm_weight_transfer is {transfer!r}"
        if reason is None:
            return AdapterShipper(policy, folder, world())
        _require_mergeable(model, reason)
        log.info(f"The vLLM servers get the whole model, with the adapter merged in, because {reason}.")
    return NativeShipper(policy, world()) if transfer == "nccl" else WholeShipper(policy, folder, world())


def _require_mergeable(model: Any, reason: str) -> None:
    refused = f"The vLLM servers cannot get the adapter by itself, because {reason}"
    if getattr(model, "is_quantized", False):
        raise InputError(
            f"{refused}, and a quantized model cannot hold it merged. Train a plain LoRA adapter with "
            'vllm_weight_transfer="folder", or load the model without quantization.'
        )
    tables, adapted = embeddings(model), adapted_modules(base_model(model)).values()
    first, last = set(tables[0].parameters()), set(tables[-1].parameters())
    if any(table in adapted for table in tables) and first & last and first != last:
        raise InputError(
            f"{refused}, and merging it would untie the embeddings from the head, which a server keeps tied. Leave "
            "both out of the adapter, or put both in modules_to_save with ensure_weight_tying=True."
        )
