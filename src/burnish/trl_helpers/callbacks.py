"""TRL's callbacks that ask for something which the trainer does itself: a progress bar, and a moving reference."""

from typing import Any

from torch import nn

from burnish.algorithms.base import WeightSync
from burnish.errors import InputError
from burnish.learner import Learner
from burnish.training.run_callback import Export, RunCallback


class RichProgressCallback(RunCallback):
    """Turns on the trainer's own bar, also under the `disable_tqdm` that scripts set to make room."""

    def prepare(self, args: Any, learner: Learner, export: Export) -> None:
        super().prepare(args, learner, export)
        args.disable_tqdm = False


class SyncRefModelCallback(RunCallback):
    """Moves the trainer's `ref_model` as `sync_ref_model=True` does. `accelerator` is not needed."""

    options_read = ("ref_model_sync_steps", "ref_model_mixup_alpha")

    def __init__(self, ref_model: Any, accelerator: Any) -> None:
        self.ref_model, self.accelerator = ref_model, accelerator

    def prepare(self, args: Any, learner: Learner, export: Export) -> None:
        super().prepare(args, learner, export)
        if not hasattr(args, "sync_ref_model") or getattr(args, "precompute_ref_log_probs", False):
            raise InputError(
                "SyncRefModelCallback needs a reference that can move, so a config that has sync_ref_model, "
                "without precompute_ref_log_probs. Leave the callback out."
            )
        if not _is_reference(self.ref_model, learner):
            raise InputError(
                "SyncRefModelCallback moves only the trainer's own ref_model. "
                "Set sync_ref_model=True in the config in its place."
            )

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        sync = WeightSync("reference", args.ref_model_sync_steps, args.ref_model_mixup_alpha)
        sync.apply(self._learner, state.global_step)


def _is_reference(model: Any, learner: Learner) -> bool:
    """Tell whether this is the model that the trainer was given, or the view of a snapshot that it shows."""
    if attached := learner.attached.get("reference"):
        return model is attached.model
    policy = learner.policy
    if not isinstance(model, nn.Module) or policy.sharded or "reference" not in policy.weights:
        return False
    kept = {tensor.data_ptr() for _, tensor in policy.weights.export("reference", policy.device, frozen=False)}
    return kept <= {parameter.data_ptr() for parameter in model.parameters()}
