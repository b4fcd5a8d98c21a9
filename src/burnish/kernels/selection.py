"""Decides between each fast path and its plain twin, by trying the fast one on this machine."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from burnish.distributed.world import World
from burnish.errors import first_line
from burnish.kernels.attention import Unsupported
from burnish.kernels.head import Scorer, score
from burnish.kernels.sdpa import BlockAttention, TreeAttention
from burnish.runtime.logs import log

Fast = TypeVar("Fast")
Plain = TypeVar("Plain")
Forwards = Mapping[nn.Module, Callable[..., Any]]  # what runs in place of each module's own `forward`


def select_fast_path(
    build: Callable[[], Fast],
    verify: Callable[[Fast], object],
    *,
    plain: Plain,
    message: str | None,
    level: int = logging.WARNING,
    world: World | None = None,
    rehearse: Callable[[Fast], object] | None = None,
) -> Fast | Plain:
    """Return what `build` makes if `verify` accepts it. Otherwise log `message` with its {reason}, and return `plain`.

    With a `world`, a failure on any rank holds for all. A rank that failed within a collective would leave the others
    waiting, so a `verify` that needs other ranks comes with a `rehearse`, which runs the same code without them.
    """
    with _trial(world) as reasons:
        fast = build()
        (rehearse or verify)(fast)
    if rehearse and not reasons:
        with _trial(world, Unsupported) as reasons:
            verify(fast)
    if not reasons:
        return fast
    if message:
        log.log(level, message.format(reason=reasons[0]))
    return plain


@contextmanager
def _trial(world: World | None, caught: type[Exception] = Exception) -> Iterator[list[str]]:
    """Collect the reasons why the block failed. Compilers fail in many ways, and none of them should end a run."""
    reasons: list[str] = []
    try:
        yield reasons
    except caught as error:
        if world is None and isinstance(error, torch.OutOfMemoryError):  # the caller may try again with less
            raise
        reasons.append(first_line(error) or type(error).__name__)
    if world is not None:
        reasons[:] = [reason for each in world.gather(reasons) for reason in each]


def require_close(what: str, found: Tensor, expected: Tensor, limit: float) -> None:
    """Raise `Unsupported` if a fast path's result is further from the plain one than `limit`, or is not finite."""
    if not (error := disagreement(found, expected)) <= limit:
        raise Unsupported(f"{what} are {error:.1%} off")


def disagreement(found: Tensor, expected: Tensor) -> float:
    """Return the norm of the difference, as a share of the norm of `expected`."""
    return float((found.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-30))


def tolerance(dtype: torch.dtype) -> float:
    """Return the `disagreement` that a fast path is allowed. Rounding alone gives about 2% in bf16."""
    return 2e-3 if dtype == torch.float32 else 0.1


@dataclass(frozen=True)
class Kernels:
    """The code that a policy runs for its attention, its layers and its head. The defaults are the plain paths."""

    attention: TreeAttention = BlockAttention
    length: Callable[[int], int] = int  # what a tree of this many tokens is padded to
    forwards: Forwards = field(default_factory=dict)
    scorer: Scorer = score

    @contextmanager
    def compiler_settings(self) -> Iterator[None]:
        """Let one layer's code be compiled in several variants: for training, for scoring and for decoding."""
        if self is PLAIN:
            yield
            return
        from torch._inductor import config  # slow to import

        # FlexAttention cannot take a soft cap that is traced as a variable. Inductor would fuse the reductions of a
        # norm's backward pass only above certain lengths, and compile the layer again at each of them.
        with (
            torch._dynamo.config.patch(recompile_limit=64, specialize_float=True),
            config.patch({"triton.mix_order_reduction": False}),
        ):
            yield


PLAIN = Kernels()
