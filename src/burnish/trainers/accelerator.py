"""What scripts ask of `trainer.accelerator`, answered for the processes of this run, and what their own needs."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NoReturn, Self, TypeVar

import accelerate
import torch
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import DistributedType, patch_environment, recursively_apply, release_memory
from safetensors.torch import save_file

from burnish.distributed.world import world
from burnish.errors import InputError
from burnish.model.parallel.shards import is_spread, whole
from burnish.runtime.logs import warn_once
from burnish.trainers.unserved import MemberError

T = TypeVar("T")
_PRECISIONS = {torch.bfloat16: "bf16", torch.float16: "fp16"}
_ENGINES = ("DEEPSPEED", "FSDP", "MEGATRON_LM", "PARALLELISM_CONFIG")


class FsdpPlugin:
    """What scripts tell FSDP before they save. burnish always saves the whole model."""

    state_dict_type = "FULL_STATE_DICT"
    fsdp_version = 2

    def set_state_dict_type(self, state_dict_type: Any = None) -> None:
        if state_dict_type is not None and "FULL_STATE_DICT" not in str(state_dict_type):
            raise InputError(f"burnish saves whole models, and no {state_dict_type}. Use FULL_STATE_DICT.")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "state_dict_type":
            self.set_state_dict_type(value)
        else:
            warn_once(f"fsdp_plugin.{name} has no effect, since the model is sharded already. Use fsdp_config.")


@dataclass(frozen=True)
class Accelerator:
    """Not accelerate's class: its `prepare` and `backward` would seem to steer a loop that they cannot reach."""

    device: torch.device
    _dtype: torch.dtype
    is_fsdp2: bool
    deepspeed_plugin = scaler = None
    sync_gradients = True  # a step is taken whole

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(accelerate.Accelerator, name):
            raise AttributeError(f"trainer.accelerator has no attribute {name!r}")
        raise MemberError(
            f"trainer.accelerator.{name} is not served, since burnish does not train through accelerate. Use "
            "trainer.log, trainer.save_model or a TrainerCallback, or write your own loop on burnish.Learner."
        )

    @property
    def state(self) -> Self:
        """accelerate's state has the same names as its accelerator."""
        return self

    @property
    def fsdp_plugin(self) -> FsdpPlugin | None:
        return FsdpPlugin() if self.is_fsdp2 else None

    @property
    def mixed_precision(self) -> str:
        return _PRECISIONS.get(self._dtype, "no")

    @property
    def distributed_type(self) -> DistributedType:
        if self.is_fsdp2:
            return DistributedType.FSDP
        several = DistributedType.MULTI_CPU if self.device.type == "cpu" else DistributedType.MULTI_GPU
        return several if self.use_distributed else DistributedType.NO

    @property
    def use_distributed(self) -> bool:
        return world().size > 1

    @property
    def num_processes(self) -> int:
        return world().size

    @property
    def process_index(self) -> int:
        return world().rank

    @property
    def local_process_index(self) -> int:
        return world().local_rank

    @property
    def is_main_process(self) -> bool:
        return world().is_first

    @property
    def is_local_main_process(self) -> bool:
        return world().local_rank == 0

    @property
    def is_last_process(self) -> bool:
        return world().rank == world().size - 1

    def print(self, *values: Any, **options: Any) -> None:
        if self.is_local_main_process:
            print(*values, **options)

    def wait_for_everyone(self) -> None:
        world().barrier()

    end_training = wait_for_everyone  # `report_to` integrations close themselves

    def main_process_first(self) -> AbstractContextManager[None]:
        return _in_turn(self.is_main_process)

    def local_main_process_first(self) -> AbstractContextManager[None]:
        return _in_turn(self.is_local_main_process)

    def gather(self, tensor: T) -> T:
        """Every rank's tensor, joined along the first dimension. It may be in lists, tuples and dicts."""

        def joined(own: torch.Tensor) -> torch.Tensor:
            return torch.cat(world().gather(torch.atleast_1d(own.detach()).cpu())).to(own.device)

        return tensor if world().size == 1 else recursively_apply(joined, tensor, error_on_other_type=True)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """As `gather`, or every rank's list of other things, joined. No rank repeats rows, so none are dropped."""
        try:
            recursively_apply(lambda tensor: tensor, input_data, error_on_other_type=True)
        except TypeError:
            use_gather_object = True
        if use_gather_object and world().size > 1:
            return [each for own in world().gather(input_data) for each in own]
        return self.gather(input_data)

    def reduce(self, tensor: T, reduction: str = "sum", scale: float = 1.0) -> T:
        if reduction not in ("sum", "mean"):
            raise InputError(f'accelerator.reduce takes no reduction {reduction!r}. Use "sum" or "mean".')

        def reduced(own: torch.Tensor) -> torch.Tensor:
            total = torch.stack(world().gather(own.detach().cpu())).sum(0).to(own.device)
            total = total / world().size if reduction == "mean" else total
            return total if scale == 1 else total * scale

        return recursively_apply(reduced, tensor, error_on_other_type=True)

    def unwrap_model(self, model: T, keep_fp32_wrapper: bool = True, keep_torch_compile: bool = True) -> T:
        return model

    def get_state_dict(self, model: Any, unwrap: bool = True) -> dict[str, torch.Tensor]:
        """The model's state, with sharded tensors gathered on the CPU. All ranks must then call this together."""
        return {name: whole(t, self.device).cpu() if is_spread(t) else t for name, t in model.state_dict().items()}

    def save(self, obj: Any, f: Any, safe_serialization: bool = False) -> None:
        if self.is_main_process:
            (save_file if safe_serialization else torch.save)(obj, f)

    def autocast(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._dtype == torch.float32 else torch.autocast(self.device.type, self._dtype)

    def free_memory(self, *objects: Any) -> Any:
        return release_memory(*objects)


def restore_accelerate_state(accelerator: Accelerator) -> None:
    """Set up again the state that all of accelerate's `Accelerator`s share, if the program has made one.

    Every `TrainingArguments` clears it, and starts anew only the part that describes the processes.
    """
    if AcceleratorState._shared_state or not GradientState._shared_state:  # the second is filled once, and stays
        return
    # A launcher's engine would change how transformers loads models. burnish has read those settings itself.
    with patch_environment(**{f"ACCELERATE_USE_{engine}": "false" for engine in _ENGINES}):
        accelerate.Accelerator(
            cpu=accelerator.device.type == "cpu",
            mixed_precision=accelerator.mixed_precision,
            gradient_accumulation_steps=GradientState().num_steps,
        )


@contextmanager
def _in_turn(goes_first: bool) -> Iterator[None]:
    if not goes_first:
        world().barrier()
    yield
    if goes_first:
        world().barrier()
