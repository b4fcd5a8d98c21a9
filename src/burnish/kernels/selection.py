"""The plain and the compiled way to run a model's layers, attention and head."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from burnish.errors import first_line
from burnish.kernels.head import Scorer, score
from burnish.kernels.sdpa import BlockAttention
from burnish.model.layers import Forwards
from burnish.model.layouts import TreeAttention
from burnish.runtime.logs import log


@dataclass(frozen=True)
class Kernels:
    attention: TreeAttention = BlockAttention
    length: Callable[[int], int] = int  # what a tree of this many tokens is padded to
    forwards: Forwards = field(default_factory=dict)
    scorer: Scorer = score

    def compiler_settings(self) -> AbstractContextManager[Any]:
        """One layer's code serves training, scoring and decoding, each compiled as a variant of its own."""
        return nullcontext() if self is PLAIN else _compiler_settings()


PLAIN = Kernels()


@contextmanager
def _compiler_settings() -> Iterator[None]:
    from torch._inductor import config  # slow to import

    # FlexAttention cannot take a soft cap that is traced as a variable. Inductor would fuse the reductions of a
    # norm's backward pass only above certain lengths, and compile the layer again at each of them.
    with (
        torch._dynamo.config.patch(recompile_limit=64, specialize_float=True),
        config.patch({"triton.mix_order_reduction": False}),
    ):
        yield


def compiled_kernels(layers: list[nn.Module], device: torch.device) -> Kernels:
    """Layers are compiled one by one, for any length. Those of one class share their code, so it is built once."""
    forwards = {layer: torch.compile(layer.forward, dynamic=True) for layer in filter(_keeps_its_classes, layers)}
    if len(forwards) < len(layers):
        log.info("Layers with an adapter on their experts are not compiled.")
    scorer = torch.compile(score, dynamic=True)
    if device.type == "cpu":  # where FlexAttention has no backward pass
        return Kernels(forwards=forwards, scorer=scorer)
    from burnish.kernels import flex

    return Kernels(flex.FlexAttention, flex.padded_length, forwards, scorer)


def separate_parts(kernels: Kernels) -> dict[str, list[dict[str, Any]]]:
    """Each compiled part by its name, with the fields that turn it on. Where there are several ways, fastest first."""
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


@contextmanager
def falling_back(consequence: str) -> Iterator[None]:
    """Around the trial of a fast path. Compilers fail in many ways, and none of them should end a run."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        log.warning(f"{consequence}: {first_line(error)}")


def disagreement(found: torch.Tensor, expected: torch.Tensor) -> float:
    return float((found.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-30))


def tolerance(dtype: torch.dtype) -> float:
    """How far a fast path may be from its twin, as a share of the norm. Rounding alone gives about 2% in bf16."""
    return 2e-3 if dtype == torch.float32 else 0.1
