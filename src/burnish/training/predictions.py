"""Hands the model's outputs to a user's `compute_metrics`, as padded batches in the form that TRL gives them.

This is a pass of its own, since a loss never has all of a batch's logits at once.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import EvalPrediction
from transformers.trainer_pt_utils import EvalLoopContainer, nested_detach
from transformers.trainer_utils import denumpify_detensorize

from burnish.algorithms.base import Algorithm
from burnish.data.formats.tokenized import IGNORED, labels_of
from burnish.errors import InputError
from burnish.learner import Learner
from burnish.learner.batch_losses import BatchLoss
from burnish.learner.model_proxy import ModelProxy
from burnish.model.padded import PaddedBatch
from burnish.sequence import Prompt, Sequence


@dataclass(frozen=True)
class PredictionSpec:
    """What `compute_metrics` is given of a method's batch."""

    labels: Literal["targets", "tokens", "none"]
    paired: bool = False  # all chosen sides, then all rejected ones


@dataclass(frozen=True, kw_only=True)
class Predictions:
    compute_metrics: Callable[..., Any]
    preprocess: Callable[[Any, Any], Any] | None
    spec: PredictionSpec
    batch_size: int
    pad_token_id: int
    include: Collection[str]  # of "inputs" and "loss"
    by_batch: bool
    concatenate: bool

    def metrics(self, algorithm: Algorithm, learner: Learner) -> dict[str, Any]:
        """Call `compute_metrics`, with each of the algorithm's steps as a batch."""
        batches = self._batches(algorithm, learner)
        if self.by_batch:
            for number, batch in enumerate(batches, 1):
                found = self.compute_metrics(
                    EvalPrediction(**batch), compute_result=number == algorithm.steps_per_epoch
                )
        else:
            found = self.compute_metrics(EvalPrediction(**self._gathered(batches)))
        if not isinstance(found, Mapping):
            raise InputError(f"compute_metrics returned a {type(found).__name__}. Return a dict of names and numbers.")
        return denumpify_detensorize(dict(found))

    def _gathered(self, batches: Iterator[dict[str, Any]]) -> dict[str, Any]:
        kept: dict[str, EvalLoopContainer] = {}
        for batch in batches:
            for name, values in batch.items():
                container = kept.setdefault(name, EvalLoopContainer(self.concatenate, padding_index=IGNORED))
                container.add(values["input_ids"] if name == "inputs" else nested_detach(values))
                container.to_cpu_and_numpy()
        return {name: container.get_arrays() for name, container in kept.items()}

    def _batches(self, algorithm: Algorithm, learner: Learner) -> Iterator[dict[str, Any]]:
        device = learner.policy.device

        def padded(rows: list[Any], value: int) -> Tensor:
            return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=value).to(device)

        for number in range(algorithm.steps_per_epoch):
            step = algorithm.step(number)
            sequences = [sequence for unit in step.units for sequence in unit]
            if self.spec.paired:
                sequences = sequences[0::2] + sequences[1::2]
            inputs = {
                "input_ids": padded([sequence.tokens for sequence in sequences], self.pad_token_id),
                "attention_mask": padded([np.ones_like(sequence.tokens) for sequence in sequences], 0),
            }
            labels: Any = inputs["input_ids"] if self.spec.labels == "tokens" else ()
            if self.spec.labels == "targets":
                labels = inputs["labels"] = padded(list(map(labels_of, sequences)), IGNORED)
            if isinstance(step.loss, BatchLoss) and (collated := step.loss.batches[0]).obstacle:
                inputs, logits = _padded_outputs(learner, collated)
                labels = inputs.get("labels", ())
            else:
                logits = _outputs(learner, sequences)
            batch = {"predictions": self.preprocess(logits, labels) if self.preprocess else logits, "label_ids": labels}
            if "inputs" in self.include:
                batch["inputs"] = inputs
            if "loss" in self.include:
                loss = learner.measure(step.units, step.loss).metrics["loss"]
                batch["losses"] = torch.full((step.num_rows,), loss, device=device)
            yield batch


@torch.no_grad()
def _padded_outputs(learner: Learner, batch: PaddedBatch) -> tuple[dict[str, Any], Tensor]:
    """A collator's batch that its sequences do not describe in full, on the device, and its [B, L, V] logits."""
    model = ModelProxy(learner.policy, learner.memory, router_weight=0.0)
    inputs = model.on_device(batch.inputs, [])
    with learner.policy.running(own_attention=True):
        return inputs, model(**{name: inputs[name] for name in batch.model_inputs}).logits


@torch.no_grad()
def _outputs(learner: Learner, sequences: list[Sequence]) -> Tensor:
    """[B, L, V] logits, 0 after a sequence's end, or a scalar head's [B, 1] scores."""
    policy = learner.policy
    if policy.backbone.scalar:
        values = [scores.values for scores in learner.forward(sequences) if scores.values is not None]
        return torch.stack(values).to(policy.device)
    if learner.mesh.parallel.engine == "megatron":  # whose ranks run only through its schedules
        policy = policy.whole()
    longest = max(len(sequence.tokens) for sequence in sequences)
    logits = torch.zeros(len(sequences), longest, policy.vocab_size, device=policy.device)
    with policy.running(own_attention=True):
        for row, sequence in zip(logits, sequences, strict=True):
            inputs, _, _ = policy.lay_out([Prompt(sequence.tokens, sequence.media)], layout="rows")
            row[: len(sequence.tokens)] = policy.backbone.project(policy.backbone(inputs)[0][: len(sequence.tokens)])
    return logits
