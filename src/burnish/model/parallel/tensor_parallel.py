"""Splits a model's attention and MLP blocks over ranks, as its own `tp_plan` says, adapters included."""

import logging
import re
from collections import defaultdict
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from burnish.errors import InputError
from burnish.model.load import base_model
from burnish.runtime.logs import log

_PER_HEAD = "replicated_with_grad_allreduce"  # such as a norm of queries: each rank's gradient covers its own heads
Block = dict[nn.Module, str]  # a block's children, and their styles

# It would advise every rank on how torch gathers a tensor that is both split and sharded.
logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)


class TensorPlan:
    """Splits the blocks for which the model's plan accounts for every weight. Any other is computed on every rank."""

    def __init__(self, model: Any, layers: list[nn.Module], mesh: DeviceMesh) -> None:
        inner, self._mesh = base_model(model), mesh
        inside = {module for layer in layers for module in layer.modules()}
        styles, planned = inner.tp_plan or {}, defaultdict[str, Block](dict)
        for path, module in inner.named_modules():
            if module in inside and (style := styles.get(re.sub(r"\.\d+(?=\.|$)", ".*", path))):
                planned[path.rpartition(".")[0]][module] = style
        blocks = {path: block for path, block in planned.items() if _can_split(inner.get_submodule(path), block)}
        if not blocks:
            raise InputError(f"{type(inner).__name__} has no tensor-parallel plan that burnish follows. Use FSDP.")
        if left := sorted({path.rpartition(".")[2] for path in planned.keys() - blocks.keys()}):
            log.info(f"Tensor parallelism leaves these blocks whole on every rank: {', '.join(left)}.")
        self._styles = {module: style for block in blocks.values() for module, style in block.items()}
        _require_even(inner.config.get_text_config(), self._styles, mesh.size())
        self.per_head = [module for module, style in self._styles.items() if style == _PER_HEAD]

    def split(self, layer: nn.Module) -> None:
        for module in list(layer.modules()):
            if (style := self._styles.get(module)) in ("colwise", "rowwise"):
                for linear in _linears(module, style):
                    how = ColwiseParallel() if style == "colwise" else RowwiseParallel()
                    parallelize_module(linear, self._mesh, how, src_data_rank=None)


def _linears(module: Any, style: str) -> list[nn.Module]:
    """List the layers to split. Of an adapter's two matrices, only that on the side which is split is among them."""
    if not hasattr(module, "base_layer"):
        return [module]
    if not hasattr(module, "lora_A") or getattr(module, "lora_variant", None):
        raise InputError("Tensor parallelism serves plain LoRA, and not DoRA or other adapters. Use FSDP for those.")
    return [module.base_layer, *(module.lora_B if style == "colwise" else module.lora_A).values()]


def _can_split(parent: nn.Module, block: Block) -> bool:
    styles = set(block.values())
    linears = [getattr(module, "base_layer", module) for module, style in block.items() if style != _PER_HEAD]
    return (
        {"colwise", "rowwise"} <= styles <= {"colwise", "rowwise", _PER_HEAD}
        and all(type(linear) is nn.Linear for linear in linears)
        and set(parent.parameters()) == {parameter for module in block for parameter in module.parameters()}
    )


def _require_even(config: Any, styles: Block, ranks: int) -> None:
    sizes = {name: getattr(config, name, None) or 0 for name in ("num_attention_heads", "num_key_value_heads")}
    widths: set[Any] = {getattr(m, "base_layer", m).out_features for m, style in styles.items() if style == "colwise"}
    for name, size in [*sizes.items(), *(("layer width", width) for width in widths)]:
        if size % ranks:
            raise InputError(f"{ranks} tensor-parallel ranks cannot share the model's {name} of {size}. Use fewer.")
