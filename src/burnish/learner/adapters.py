"""Lets several learners each train an adapter of their own on one copy of a model's weights."""

import math
from collections import defaultdict
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from burnish.distributed.mesh import Parallel
from burnish.errors import InputError
from burnish.learner import gradients
from burnish.learner.learner import Learner
from burnish.learner.placement import Placement
from burnish.model.layouts import Layout
from burnish.model.load import UNCHANGED, has_adapter, load_model
from burnish.model.lora import Adapter, Lora, lora_config, with_lora
from burnish.model.memory.workload import MemoryOptions, Workload
from burnish.model.overflow import load_in_range
from burnish.model.parallel.gathering import shallow_copy
from burnish.model.parallel.shards import whole
from burnish.model.policy import Policy
from burnish.objectives.loss import Batch, Head, Loss, Scores
from burnish.objectives.metrics import Metrics, Sum, combine
from burnish.objectives.token_sums import Likelihood, TokenSum
from burnish.sequence import FloatArray, Sequence


@dataclass(frozen=True)
class Adam:
    learning_rate: float = 1e-4
    beta1: float = 0.9
    beta2: float = 0.95
    eps: float = 1e-12
    weight_decay: float = 0.0
    grad_clip_norm: float = 0.0  # 0 does not clip

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            least = 1e-30 if name == "eps" else 0  # any smaller, and a gradient of 0 would be divided by 0
            most = 1 if name.startswith("beta") else math.inf
            if not least <= value < most:
                raise InputError(f"{name}={value} is out of range: make it at least {least}, and less than {most}.")


class SharedBase:
    """A frozen model that makes learners. Its options are `Learner`'s, but only `compile=True` compiles each one."""

    def __init__(
        self,
        model: str,
        *,
        model_init_kwargs: Mapping[str, Any] | None = None,
        trust_remote_code: bool = False,
        device: str | torch.device | None = None,
        bf16: bool | None = None,
        fp16: bool | None = None,
        layout: Layout | None = None,
        micro_batch_tokens: int | None = None,
        activation_checkpointing: bool | None = None,
        compile: bool | None = None,
        parallel: Parallel | None = None,
    ) -> None:
        self._options = MemoryOptions(micro_batch_tokens, activation_checkpointing, compile=bool(compile))
        self._name, self._layout = model, layout
        self._init_kwargs, self._trust_remote_code = dict(model_init_kwargs or {}), trust_remote_code
        # In any precision but that of computing, each learner would need a converted copy of its own.
        if any(self._init_kwargs.pop(key, None) not in (None, "auto") for key in ("dtype", "torch_dtype")):
            raise InputError("A shared base is held in the precision of computing. Drop dtype, and set bf16 or fp16.")
        self._placement, self._spread = Placement.choose(device, bf16, parallel, fp16).for_shared_base(
            model, init_kwargs=self._init_kwargs, trust_remote_code=trust_remote_code
        )
        placement, load = self._placement, partial(self._load, mapped=self._spread)
        # This model is never trained or given an adapter, but only copied.
        self.model, dtype = load_in_range(model, load, placement.dtype, asked=bool(fp16), world=placement.mesh.world)
        self._placement = replace(placement, dtype=dtype)
        self._pool: dict[str, Tensor] = {}
        # A trial fills the pool, and shows before any client comes that this model can be trained here.
        trial = self._policy(lora_config(self.model, Lora(1, train_attn=False, train_mlp=False)), 0, quiet=False)
        self.vocab_size = trial.vocab_size
        # Free memory decides the order of summation, which other learners must not change.
        self._placement = replace(self._placement, fixed_machine=self._placement.machine())

    @cached_property
    def whole(self) -> Policy:
        """The base as a policy that needs no other rank. Where the learners' base is sharded, this is one more copy."""
        model = self._load(self._placement.dtype, mapped=False) if self._spread else shallow_copy(self.model)
        return Policy(model, self._placement.dtype, layout=self._layout, frozen=True, quiet=True)

    def new_learner(self, config: Any, seed: int | None) -> "AdapterLearner":
        return AdapterLearner(self._placement, self._policy(config, seed, quiet=True), self._options)

    def _policy(self, config: Any, seed: int | None, *, quiet: bool) -> Policy:
        model = with_lora(shallow_copy(self.model), config, seed, self._init_kwargs.get("revision"))
        return self._placement.policy(model, layout=self._layout, trained=True, pool=self._pool, quiet=quiet)

    def _load(self, dtype: torch.dtype, *, mapped: bool) -> Any:
        model = load_model(
            self._name,
            torch.device("cpu") if mapped else self._placement.device,
            dtype,
            init_kwargs=self._init_kwargs | {"dtype": "auto" if mapped else dtype},
            trust_remote_code=self._trust_remote_code,
        )
        if has_adapter(model):
            raise InputError(f"{self._name} is an adapter. Name its base model, or merge the two with `burnish merge`.")
        setattr(model, UNCHANGED, True)
        return model.requires_grad_(False)


class AdapterLearner(Learner):
    """Trains one adapter on a `SharedBase`. A batch is added to the gradient whole, or not at all."""

    def __init__(self, placement: Placement, policy: Policy, options: MemoryOptions) -> None:
        self._set_up(placement, policy, Workload(), options, dropout=False, router_aux_loss_coef=0.0)
        self._before_batch: dict[Tensor, Tensor] = {}  # the gradient as it was before the latest batch

    def run(
        self, sequences: list[Sequence], loss: TokenSum, *, learn: bool, continues: bool = False
    ) -> tuple[list[FloatArray], float]:
        """Return each sequence's logprobs, or its candidates', and the loss. With `learn`, add the gradient.

        With `continues`, the sequences belong to the same batch as those of the last call.
        """
        by_width = defaultdict[tuple[int, ...], list[tuple[Sequence]]](list)
        for place, sequence in enumerate(sequences):
            _check_columns(sequence, loss, f"Datum {place}")
            self.policy.check(sequence, f"Datum {place}")
            by_width[_shape(sequence)[1:]].append((sequence.with_columns(place=place),))
        parts: list[Metrics] = []
        weights = self.policy.weights
        if learn and not continues:
            self._before_batch = {master: master.grad for master in weights.masters if master.grad is not None}
        with weights.all_or_nothing() if learn else nullcontext():
            for width, units in by_width.items():
                reporting = _Reporting(replace(loss, head=Head(candidates=bool(width))))
                parts += self._runner().losses(list(units), reporting, learn=learn)[0]
            total = combine({"loss": part["loss"]} for part in parts).get("loss", 0.0)
            if learn and not math.isfinite(total + float(gradients.total_norm(self.policy, self.mesh))):
                raise InputError(
                    "The loss or its gradient is not finite, so none of it was added. "
                    "Check the size of the inputs and of the learning rate."
                )
        return _by_sequence(parts, sequences), total

    def take_back(self) -> None:
        """Remove what the latest batch has added to the gradient."""
        for master in self.policy.weights.masters:
            master.grad = self._before_batch.get(master)

    def step(self, adam: Adam) -> dict[str, float]:
        for group in self.optimizer.param_groups:
            group.update(betas=(adam.beta1, adam.beta2), eps=adam.eps, weight_decay=adam.weight_decay)
        self._before_batch = {}
        metrics = self.optim_step(learning_rate=adam.learning_rate, max_grad_norm=adam.grad_clip_norm)
        if not math.isfinite(metrics["grad_norm"]):
            raise InputError(
                "No step was taken, since the sum of the batches' gradients is not finite. It has been dropped. "
                "Check the size of the inputs and of the learning rate."
            )
        return metrics

    def adapter(self) -> Adapter:
        """Return a copy of the adapter, which later steps leave alone."""
        tensors = {
            name.replace(".default.", "."): whole(master, self.policy.device).to("cpu", copy=True)
            for name, master in self.policy.weights.named_masters().items()
        }
        return Adapter(self.model.peft_config["default"], tensors)


@dataclass(frozen=True)
class _Reporting:
    """Passes each logprob, and whose it is, out among the metrics, which are gathered from all ranks."""

    loss: Loss

    @property
    def head(self) -> Head:
        return self.loss.head

    def __call__(self, scores: Scores, batch: Batch) -> tuple[Tensor, Metrics]:
        logprobs = scores.logprobs if scores.candidate_logprobs is None else scores.candidate_logprobs
        return self.loss(scores, batch)[0], {"logprobs": Sum(logprobs), "places": Sum(batch.per_sequence("place"))}


def _shape(sequence: Sequence) -> tuple[int, ...]:
    return (sequence.targets if sequence.candidates is None else sequence.candidates).shape


def _check_columns(sequence: Sequence, loss: TokenSum, what: str) -> None:
    """Check the loss's inputs before any pass, since within one only the rank that has the sequence would notice."""
    if sequence.candidates is not None and not isinstance(loss, Likelihood):
        raise InputError(f"{what} has several targets for each position, which only cross_entropy takes.")
    if set(sequence.columns) != set(loss.columns):
        raise InputError(
            f"{what} has the inputs {sorted(sequence.columns)} beside its targets, but this loss takes "
            f"{sorted(loss.columns)}. Give exactly those."
        )
    for name, column in sequence.columns.items():
        if column.shape != _shape(sequence):
            raise InputError(f"{what} has {name} of shape {column.shape}. Give them its targets', {_shape(sequence)}.")
        if not np.isfinite(column).all():
            raise InputError(f"{what} has {name} that are not finite. Replace them, with 0 where they do not count.")


def _by_sequence(parts: list[Metrics], sequences: list[Sequence]) -> list[FloatArray]:
    found: dict[int, FloatArray] = {}
    for part in parts:
        places = part["places"].values.long().tolist()
        shapes = [_shape(sequences[place]) for place in places]
        pieces = torch.split(part["logprobs"].values.flatten().cpu(), [math.prod(shape) for shape in shapes])
        found |= {place: piece.view(shape).numpy() for place, piece, shape in zip(places, pieces, shapes, strict=True)}
    return [found[place] for place in range(len(sequences))]
