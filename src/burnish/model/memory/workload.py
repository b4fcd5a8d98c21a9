"""What a run asks of memory beside its model, and the choices that its user has made."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from burnish.errors import InputError
from burnish.model.memory.sizes import ModelSize

# The bytes of state for each trained number in fp32, by a word in the optimizer's name. Adam and its kin take 8.
_STATE_BYTES = {"sgd": 0, "adafactor": 0, "paged": 0, "ademamix": 12, "lion": 4, "rmsprop": 4, "adagrad": 4}
_WORTH_COMPILING = 50_000_000  # parameters


@dataclass(frozen=True)
class OtherModel:
    """A reference, a teacher, a reward model or a critic."""

    source: Any = None  # a name or a model. None is a copy of the weights that are trained
    init_kwargs: Mapping[str, Any] | None = None
    trust_remote_code: bool = False
    is_average: bool = False  # whether it follows the model, and so is also kept in fp32
    is_whole: bool = False  # whether a copy has the frozen weights too
    is_counted: bool = False  # whether its own weights are counted elsewhere, so that only an average is to come

    def copy_of(self, size: ModelSize) -> float:
        """Return what it takes that follows from the trained model's size, and so all of it unless it has a source."""
        copy = size.frozen().weight_bytes if self.is_whole else size.copy_bytes
        return copy * (self.source is None and not self.is_counted) + 4 * size.trained * self.is_average


@dataclass(frozen=True)
class Workload:
    """Lengths are in tokens, and sizes are of one rank's share. The defaults say that nothing is known."""

    longest: int = 1  # example, which no micro-batch can split
    shortest: int = 1
    step_tokens: float = math.inf  # in a large step
    target_share: float = 1.0  # of an example's tokens, at most
    compares_distributions: bool = False  # as distillation does, with a teacher's logits beside the model's
    trains: bool = True  # or else it only evaluates
    optimizer: str = "adamw_torch_fused"
    stepped: float = math.inf  # the numbers that it holds, if those are not all that have gradients

    completion: int = 0  # the most that sampling adds to an example
    prefix: int = 0  # that the samples of a group share
    sampled_rows: int = 0  # that the built-in sampler is given at once
    cached_tokens: float = 0  # for each of them, if it reaches its limit

    others: tuple[OtherModel, ...] = ()  # that are yet to be loaded or copied
    other_bytes: float = 0  # that anything else is yet to take, such as the optimizer of a critic

    @property
    def steps_by_foreach(self) -> bool:
        """Whether it is torch's Adam without `fused`, which on a GPU makes a temporary for every parameter at once."""
        return self.optimizer in ("adamw_torch", "adamw", "adam")

    def state_bytes(self, trained: float, embedded: float) -> float:
        """Return the size of the optimizer's state. That of the `embedded` numbers is never quantized."""
        wide = next((size for word, size in _STATE_BYTES.items() if word in self.optimizer), 8)
        bits = next((bits for bits in (4, 8) if f"{bits}bit" in self.optimizer), 32)
        return wide * (embedded + (trained - embedded) * bits / 32)


@dataclass(frozen=True)
class MemoryOptions:
    """Each that is None is the planner's to choose."""

    micro_batch_tokens: int | None = None
    activation_checkpointing: bool | None = None
    activation_offloading: bool | None = None
    optimizer_offloading: bool | None = None
    compile: bool | None = None

    def __post_init__(self) -> None:
        if self.micro_batch_tokens is not None and self.micro_batch_tokens < 1:
            raise InputError(
                f"micro_batch_tokens={self.micro_batch_tokens} must be positive, or unset to choose itself."
            )

    def compiles(self, num_parameters: int, device_type: str) -> bool:
        """Unless `compile` says otherwise, only a large model on a GPU is compiled."""
        return device_type == "cuda" and num_parameters >= _WORTH_COMPILING if self.compile is None else self.compile
