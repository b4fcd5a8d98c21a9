"""The `model` that a user's loss is given. It runs a padded batch without its padding, wherever that is exact."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate.utils import convert_to_fp32, recursively_apply
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutputWithPast

from burnish.kernels.head import Projection, score_in_chunks
from burnish.learner.memory import MemoryBudget
from burnish.model.hooks import hooked_modules
from burnish.model.layouts import Inputs
from burnish.model.load import base_model
from burnish.model.memory.limits import head_rows
from burnish.model.padded import PaddedBatch
from burnish.model.policy import Policy, Scored
from burnish.objectives.loss import Batch, Head, Loss, upload
from burnish.objectives.metrics import Metrics, Sum
from burnish.runtime.logs import note_once
from burnish.sequence import Prompt, Sequence

_FURTHER_OUTPUTS = ("output_hidden_states", "output_attentions", "output_router_logits")


class PaddingWasReadError(Exception):
    """A loss depends on the logits at padding, which only the padded batch has."""


class ModelProxy:
    """Stands in for the model of a policy that is `running` with its own attention. Only calls differ from it."""

    obstacle: str | None = None  # why every batch must be run as it is
    padding_obstacle: str | None = None  # why one with padding must be, if its logits are wanted
    padding_scale = 1.0  # padding gets the logits of a real token's hidden state, times this
    has_filled_padding = False

    def __init__(self, policy: Policy, memory: MemoryBudget, router_weight: float) -> None:
        self._policy, self._memory, self.router_weight = policy, memory, router_weight
        self.num_computed = 0  # tokens that have gone through the model
        self.loss_metrics: Metrics = {}  # of the latest `likelihood_loss`

    def __getattr__(self, name: str) -> Any:
        return getattr(self._policy.model, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The model's, so that a loss can ask `isinstance(model, PeftModel)`."""
        return type(self._policy.model)

    def __call__(self, *arguments: Any, **inputs: Any) -> Any:
        """Return the model's outputs in fp32."""
        if len(arguments) == 1:
            inputs, arguments = {"input_ids": arguments[0], **inputs}, arguments[1:]
        with self._without_autocast():
            # Without gradients, nothing could tell whether the logits at padding are read.
            if torch.is_grad_enabled():
                if isinstance(found := self._batch_or_obstacle(arguments, inputs), PaddedBatch):
                    return self._without_padding(found, inputs)
                _note_padding(found)
            given = (*arguments, inputs.get("input_ids"), inputs.get("inputs_embeds"))
            self.num_computed += next((each.shape[:2].numel() for each in given if isinstance(each, Tensor)), 0)
            return convert_to_fp32(self._policy.model(*arguments, **self._in_dtype(inputs) | {"use_cache": False}))

    def on_device(self, inputs: Mapping[str, Any], sequences: list[Sequence]) -> Any:
        """Return a copy of a batch for a loss to change as it likes, with any images that its `sequences` hold."""
        if any(sequence.media for sequence in sequences):
            prompts = [Prompt(sequence.tokens, sequence.media) for sequence in sequences]
            inputs = {**inputs, **self._policy.lay_out(prompts, layout="rows")[0].extra}
        return recursively_apply(partial(Tensor.to, device=self._policy.device, copy=True), inputs)

    def score_targets(self, batch: PaddedBatch, head: Head) -> Scored:
        """Score a batch's targets without building its logits."""
        sequences, routes = self._checked(batch.sequences()), bool(self.router_weight)
        with self._without_autocast():
            if obstacle := self._obstacle_to(batch):
                _note_padding(obstacle)
                scored = self._score_padded(batch, head)
            else:
                with self._policy.fast_attention():
                    savings = self._memory.savings(int(batch.visible.sum()))
                    scored = self._policy.score(sequences, head, savings=savings, router_loss=routes)
        self.num_computed += scored.num_computed
        return scored

    def _score_padded(self, batch: PaddedBatch, head: Head) -> Scored:
        policy, extra = self._policy, self._in_dtype(batch.model_inputs)
        inputs = Inputs(extra.pop("input_ids"), extra.pop("attention_mask", None), extra=extra)
        hidden, router_loss = policy.backbone(inputs, router_loss=bool(self.router_weight))
        return _scored(policy.backbone.project, hidden, batch, head, policy.chunk_rows, router_loss)

    def _batch_or_obstacle(self, arguments: tuple[Any, ...], inputs: dict[str, Any]) -> PaddedBatch | str:
        if arguments or inputs.get("input_ids") is None or inputs.get("return_dict") is False:
            return "the model is not called with named token ids"
        configs = self._policy.model.config, self._policy.model.config.get_text_config()
        if asked := [name for name in _FURTHER_OUTPUTS if any(getattr(config, name, False) for config in configs)]:
            return f"the model's config has {asked[0]}"
        batch = PaddedBatch(inputs)
        return self._obstacle_to(batch) or (None if batch.visible.all() else self.padding_obstacle) or batch

    def _obstacle_to(self, batch: PaddedBatch) -> str | None:
        if hooked := hooked_modules(self._policy.model):
            return f"a hook on {next(iter(hooked)) or 'it'} may expect them"
        return self.obstacle or batch.obstacle

    def _without_padding(self, batch: PaddedBatch, inputs: dict[str, Any]) -> CausalLMOutputWithPast:
        policy, texts = self._policy, [batch.tokens[row, start:stop] for row, start, stop in batch.documents]
        sequences = self._checked([Sequence(tokens, np.arange(len(tokens)), tokens) for tokens in texts])
        with policy.fast_attention():
            savings = self._memory.savings(sum(map(len, texts)))
            hidden, nodes, _, num_computed = policy.hidden_states(sequences, savings)
        self.num_computed += num_computed
        spread = np.full(batch.tokens.shape, len(hidden))  # padding reads a row that is added at the end
        spread[batch.visible] = nodes
        hidden = torch.cat([hidden, self.padding_scale * hidden[nodes[0], None].detach()])
        logits = policy.backbone.project(hidden.index_select(0, upload(spread.ravel(), policy.device)))
        if not batch.visible.all():
            self.has_filled_padding = True
            if logits.requires_grad:
                padding = upload(np.flatnonzero(~batch.visible), policy.device)
                logits.register_hook(partial(_refuse_gradient_at, padding))
        logits, value = logits.unflatten(0, spread.shape), None
        if (labels := inputs.get("labels")) is not None:
            loss_function, count = base_model(policy.model).loss_function, inputs.get("num_items_in_batch")
            value = loss_function(logits=logits, labels=labels, vocab_size=policy.vocab_size, num_items_in_batch=count)
        return CausalLMOutputWithPast(loss=value, logits=logits)

    def _checked(self, sequences: list[Sequence]) -> list[Sequence]:
        for sequence in sequences:
            self._policy.check(sequence, "A row of the batch")
        return sequences

    def _in_dtype(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        dtype = self._policy.dtype
        return recursively_apply(lambda each: each.to(dtype) if each.is_floating_point() else each, dict(inputs))

    def _without_autocast(self) -> torch.autocast:
        return torch.autocast(self._policy.device.type, enabled=False)


def likelihood_loss(
    model: Any, inputs: Mapping[str, Any], loss: Loss, num_targets: float | None, *, needs_outputs: bool = False
) -> tuple[Tensor, Any]:
    """Apply a loss on logprobs to a batch's `labels`, and divide it by `num_targets`, or else by their number.

    Returns it with the model's outputs, which may be None unless they are needed. `model` need not be a proxy.
    """
    batch, outputs = PaddedBatch(inputs), None
    targets, proxy = batch.targets(), model if isinstance(model, ModelProxy) else None
    router_weight = proxy.router_weight if proxy else 0.0
    if proxy and not needs_outputs:
        scored = proxy.score_targets(batch, loss.head)
    else:
        outputs = model(**batch.model_inputs | ({"output_router_logits": True} if router_weight else {}))
        scored = _scored_outputs(outputs, batch, loss.head)
    weight = 1 / max(num_targets or len(targets.at), 1)
    value, metrics = loss(scored.scores, Batch([targets.with_columns(weights=weight)], scored.scores.logprobs.device))
    if router_weight and scored.router_loss is not None:
        share = scored.router_loss * weight * len(targets.at)
        value, metrics = value + router_weight * share, {**metrics, "aux_loss": Sum(share)}
    if proxy:
        proxy.loss_metrics = metrics
    return value, outputs


def outputs_with_metrics(model: Any, inputs: Mapping[str, Any], loss: Loss) -> Any:
    """Return the model's outputs for another loss to use, and leave the metrics of `loss` with the proxy."""
    batch = PaddedBatch(inputs)
    outputs = model(**batch.model_inputs)
    if isinstance(model, ModelProxy) and batch.labels is not None:
        with torch.no_grad():
            targets = Batch([batch.targets().with_columns(weights=1)], outputs.logits.device)
            _, model.loss_metrics = loss(_scored_outputs(outputs, batch, loss.head).scores, targets)
    return outputs


def _scored_outputs(outputs: Any, batch: PaddedBatch, head: Head) -> Scored:
    logits = outputs.logits.flatten(0, 1)
    rows = head_rows(logits.shape[-1], logits.device.type)
    return _scored(Projection(nn.Identity()), logits, batch, head, rows, outputs.get("aux_loss"))


def _scored(
    project: Projection, hidden: Tensor, batch: PaddedBatch, head: Head, rows: int, router_loss: Tensor | None
) -> Scored:
    """Score the targets of a batch by its [B * T, H] hidden states."""
    targets = batch.targets()
    places, tokens = upload(np.stack([targets.at, targets.targets]), hidden.device)
    scores = score_in_chunks(project, hidden.index_select(0, places), tokens, head, rows=rows)
    return Scored(scores, router_loss, batch.tokens.size)


def _refuse_gradient_at(places: Tensor, gradient: Tensor) -> None:
    if gradient.index_select(0, places).any():
        raise PaddingWasReadError


def _note_padding(reason: str) -> None:
    note_once(f"The model runs on padded batches, which is slower, because {reason}.")
