"""Keeps computing in fp16 within its range: a loss scale for the gradients, and checks of the activations."""

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from burnish.distributed.world import ALONE, World
from burnish.errors import InputError
from burnish.model.load import ModelSource, base_model
from burnish.runtime.logs import warn_once
from burnish.runtime.randomness import random_state, set_random_state

_LARGEST = torch.finfo(torch.float16).max
_LOWEST_SCALE, _HIGHEST_SCALE = 2.0**-16, 2.0**24  # a loss may be a sum over very many tokens, and so need less than 1
_BACKOFF = 4
_GROWTH_STEPS = 100  # an overflow costs one more pass and loses no step, so a higher scale is tried fairly often
_PROBE_TOKENS = 32


@dataclass
class LossScale:
    """What a loss is multiplied by, so that small gradients survive in fp16. Powers of two are undone exactly.

    Checkpoints hold the fields under these names.
    """

    value: float = 2.0**16
    since: int = 0  # the optimizer step in which it last changed

    def candidates(self, step: int) -> list[float]:
        """Return the scales to try in this step, from the highest down."""
        scales = [min(2 * self.value, _HIGHEST_SCALE) if step - self.since >= _GROWTH_STEPS else self.value]
        while scales[-1] > _LOWEST_SCALE:
            scales.append(max(scales[-1] / _BACKOFF, _LOWEST_SCALE))
        return scales

    def keep(self, value: float, step: int) -> None:
        """Go on with a scale that has given a finite gradient. Doing a step twice leaves the same state."""
        if value != self.value:
            self.value, self.since = value, step


class OverflowWatch:
    """Notes activations that fp16 cannot hold, without waiting for the device until it is asked."""

    def __init__(self) -> None:
        self._flags: list[Tensor] = []

    @contextmanager
    def on(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        """Look at the first input and the first output of each of these modules."""
        with ExitStack() as handles:
            for module in modules:
                handles.enter_context(module.register_forward_hook(self._note))
            yield

    def on_final_states(self, model: Any, dtype: torch.dtype) -> AbstractContextManager[None]:
        """Look at the last hidden states of a model that computes in fp16. An overflow in any layer spoils those."""
        return self.on([base_model(model).get_decoder()] if dtype == torch.float16 else [])

    def _note(self, _: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        for tensor in (*args[:1], output[0] if isinstance(output, tuple | dict) else output):
            if isinstance(tensor, Tensor) and tensor.is_floating_point():
                self._flags.append(tensor.detach().abs().le(_LARGEST).logical_not().any())

    def has_overflowed(self) -> bool:
        return bool(self._flags) and bool(torch.stack(self._flags).any())

    def require_none(self) -> None:
        if self.has_overflowed():
            raise InputError(f"{overflow_error('the model')} If training has diverged, lower learning_rate.")


def overflow_error(whose: str) -> InputError:
    return InputError(
        f"The activations of {whose} are beyond the range of fp16, which ends at {_LARGEST:,.0f}. "
        "Set fp16=False, to compute in bf16 where that is fast and otherwise in fp32."
    )


def load_in_range(
    source: ModelSource, load: Callable[[torch.dtype], Any], dtype: torch.dtype, *, asked: bool, world: World = ALONE
) -> tuple[Any, torch.dtype]:
    """Load a model for computing in `dtype`, and return it with that dtype, or with fp32 if fp16 cannot hold it.

    If fp16 was `asked` for, such a model is refused. All ranks of the `world` call this together.
    """
    if dtype != torch.float16:
        return load(dtype), dtype
    randomness = random_state(host := torch.device("cpu"))
    model = load(dtype)
    if not any(world.gather(_overflows(model))):
        return model, dtype
    name = base_model(model).name_or_path or type(base_model(model)).__name__
    if asked:
        raise overflow_error(name)
    warn_once(f"The activations of {name} are beyond the range of fp16, so it computes in fp32, which is slower.")
    if not isinstance(source, nn.Module):  # its weights may have been rounded to fp16 as they were read
        del model
        gc.collect()
        set_random_state(randomness, host)
        model = load(torch.float32)
    for module in model.modules():
        if getattr(module, "compute_dtype", None) == torch.float16:  # a 4-bit layer
            module.compute_dtype = torch.float32
    return model, torch.float32


@torch.no_grad()
def _overflows(model: Any) -> bool:
    """Run the model as it is, in whatever precision, so that an object is not rounded before the answer is known."""
    config, watch, was_training = model.config.get_text_config(), OverflowWatch(), model.training
    size, start = getattr(config, "vocab_size", 2), getattr(config, "bos_token_id", None) or 0
    length = min(_PROBE_TOKENS, (getattr(config, "max_position_embeddings", None) or 2 * _PROBE_TOKENS) // 2)
    tokens = torch.randint(size, (1, length), generator=torch.Generator().manual_seed(0))
    tokens[0, 0] = start % size  # many models have their largest activations at the start of a text
    # Modules without weights may be given a mask, or return one, which holds the lowest number on purpose.
    weighted = [module for module in model.modules() if module._parameters and not module._modules]
    try:
        with watch.on(weighted):
            model.eval()(input_ids=tokens.to(model.device))
    except torch.OutOfMemoryError:
        raise
    except Exception:  # such as attention that takes only 16 bits. Every later pass is watched anyway
        return False
    finally:
        model.train(was_training)
    return watch.has_overflowed()
