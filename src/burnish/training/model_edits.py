"""Takes up what a program does to the model while it trains, and says where that cannot have its usual effect."""

import torch

from burnish.distributed.world import world
from burnish.learner import Learner
from burnish.learner.optimizer_step import parameters_of
from burnish.model.hooks import hooked_modules
from burnish.model.load import base_model
from burnish.model.parallel.shards import local
from burnish.runtime.logs import warn_once


def checksums(learner: Learner) -> list[float]:
    """The sum and the norm of each trained weight, since torch counts no edit that is made through `.data`."""
    weights = [local(master.data) for master in learner.policy.weights.masters]
    return torch.stack([*torch._foreach_norm(weights), *map(torch.sum, weights)]).tolist()


def take_up_edits(learner: Learner, earlier: list[float] | None) -> None:
    """Have the next pass compute with the model as callbacks have left it. All ranks call this together.

    Samplers are not sent the weights again if those still have the `earlier` checksums.
    """
    is_edited = earlier is None or any(world().gather(checksums(learner) != earlier))
    learner.policy.weights.follow_model(frozen=False, tell_copies=is_edited)
    warn_of_edits(learner)


def warn_of_edits(learner: Learner) -> None:
    stepped = set(parameters_of(learner.optimizer))
    if left_out := {p for p in learner.policy.weights.masters if p.requires_grad and p not in stepped}:
        first = next(name for name, parameter in learner.model.named_parameters() if parameter in left_out)
        warn_once(
            f"Some parameters, such as {first}, require a gradient but are not in the optimizer, so they will "
            "not change. Freeze them, or add them to it."
        )
    for name, module in hooked_modules(learner.model).items():
        if learner.mesh.parallel.engine == "megatron":
            warn_once('Megatron computes with modules of its own, without your hooks. Use learner_backend="torch".')
        elif module is learner.model or module is base_model(learner.model):
            if learner.policy.backbone.splits:
                warn_once(
                    "A hook on the whole model neither sees nor changes its logits, which are computed afterwards, a "
                    "chunk at a time. For that, register it on model.get_output_embeddings()."
                )
        elif learner.policy.layout != "rows":
            warn_once(
                f"Hooks such as that on {name} get a micro-batch as one row, in which shared tokens stand once. If "
                'one treats tokens by their row or position, set layout="rows".'
            )
            return
