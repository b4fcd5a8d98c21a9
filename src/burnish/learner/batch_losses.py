"""Runs a loss that calls the model itself, on one padded batch at a time, as a user's `compute_loss` does."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from accelerate.utils import convert_to_fp32
from torch import Tensor, nn

from burnish.learner.micro_batches import Computation, MicroBatch, MicroBatchRunner, Share
from burnish.learner.model_proxy import ModelProxy, PaddingWasReadError
from burnish.model.padded import PaddedBatch
from burnish.model.policy import Policy
from burnish.objectives.loss import Head
from burnish.objectives.metrics import Metrics, Sum, detach
from burnish.runtime.randomness import random_state, set_random_state
from burnish.sequence import Unit

_SHARP = 4.0  # times a real token's hidden state


@dataclass
class BatchLoss:
    """A padded batch for each unit, and a function of the model and that batch which returns its share of the loss.

    The units' sequences say how large the batches are, hold any images, and are what the run's record shows.
    """

    batches: list[PaddedBatch] = field(default_factory=list)
    functions: list[Callable[[ModelProxy, dict[str, Any]], Tensor]] = field(default_factory=list)
    neftune_alpha: float = 0.0
    reads_padding: bool | None = None  # None until a batch has shown whether the loss depends on the logits there
    head = Head()


@dataclass
class BatchRunner(MicroBatchRunner):
    """Makes a micro-batch of each unit, and gives the units to the ranks in turn.

    Several ranks must be `in_step`, since a loss may gather its figures from all of them.
    """

    loss: BatchLoss

    _too_large = (
        "Out of memory on a padded batch of {} tokens, which cannot be split. "
        "Lower per_device_train_batch_size, and raise gradient_accumulation_steps to match."
    )

    def batch_losses(self, units: list[Unit], *, learn: bool) -> tuple[list[Metrics], dict[str, float]]:
        """Do what `losses` does, for the `BatchLoss`."""

        def apply_function(micro: MicroBatch, model: ModelProxy) -> tuple[Tensor, tuple[Metrics, int]]:
            value = self._probe(micro, model) if self.loss.reads_padding is None else self._call(micro, model)
            return value, (detach({**model.loss_metrics, "loss": Sum(value)}), model.num_computed)

        sequences = [sequence for unit in units for sequence in unit]
        has_media = any(each.media for each in sequences) or any(batch.extra for batch in self.loss.batches)
        computation = Computation(units, Head(), "policy", apply_function, self.dropout and learn, has_media)
        return self._apply(computation, sum(len(sequence.tokens) for sequence in sequences), learn=learn)

    def _call(self, micro: MicroBatch, model: ModelProxy) -> Tensor:
        [index], policy = micro.indices, self.policy
        batch = self.loss.batches[index]
        # The model's outputs are in fp32, and a loss may hand them to one of its layers, which are not.
        autocast = torch.autocast(policy.device.type, policy.dtype, enabled=policy.dtype != torch.float32)
        with policy.saving(self.memory.savings(batch.tokens.size)), autocast:
            return self.loss.functions[index](model, model.on_device(batch.inputs, micro.sequences))

    def _probe(self, micro: MicroBatch, model: ModelProxy) -> Tensor:
        """Call the loss with flat logits at padding and again with sharp ones, since it may read them detached."""
        randomness, model.padding_scale = random_state(self.policy.device), 0.0
        value = self._call(micro, model)
        if not model.has_filled_padding:
            return value
        first, model.padding_scale, model.num_computed = value.detach(), _SHARP, 0
        del value  # and with it the activations
        set_random_state(randomness, self.policy.device)
        if not torch.allclose(first, (value := self._call(micro, model)).detach(), rtol=1e-6, atol=0):
            raise PaddingWasReadError
        self.loss.reads_padding = False
        return value

    def _recover(self, error: Exception, micro: MicroBatch) -> bool:
        if not isinstance(error, PaddingWasReadError) or self.loss.reads_padding:
            return super()._recover(error, micro)
        self.loss.reads_padding = True
        return True

    @contextmanager
    def _running(self, policy: Policy, dropout: bool) -> Iterator[None]:
        """Ready the model as transformers' Trainer does, since the loss may call it without the proxy."""
        model = policy.model
        with (
            policy.running(dropout=dropout, own_attention=True),
            # With a cache, the documents of a packed row would attend to each other.
            _without_cache(model.config.get_text_config()),
            model.get_input_embeddings().register_forward_hook(self._add_noise),
            model.register_forward_hook(lambda _, __, outputs: convert_to_fp32(outputs)),
        ):
            yield

    def _add_noise(self, module: nn.Module, _: object, embedded: Tensor) -> Tensor:
        """NEFTune (arXiv:2310.05914): uniform noise on the [B, T, H] embeddings, of up to alpha / sqrt(T H)."""
        if not (module.training and self.loss.neftune_alpha):
            return embedded
        limit = self.loss.neftune_alpha / embedded.shape[1:].numel() ** 0.5
        return embedded + torch.empty_like(embedded).uniform_(-limit, limit)

    def _forward(self, policy: Policy, micro: MicroBatch, head: Head) -> Any:
        model = ModelProxy(policy, self.memory, self.router_weight)
        if self.loss.neftune_alpha and policy.model.training:
            model.obstacle = "NEFTune draws its noise for the padded batch"
        if self.loss.reads_padding:
            model.padding_obstacle = "the loss reads the logits at padding"
        elif self.in_step:
            model.padding_obstacle = "one of several processes could not try a batch again if the loss read padding"
        return model

    def _partition(self, units: list[Unit], indices: list[int]) -> list[tuple[Share, Share]]:
        every = {index: [sequence.tokens for sequence in units[index]] for index in indices}
        own = indices[self.mesh.data_rank :: self.mesh.data_size]
        return [({index: every[index] for index in own}, every)] if every else []

    def _plan(self, units: list[Unit], share: Share) -> list[MicroBatch]:
        return [MicroBatch([index], list(units[index]), sum(map(len, tokens))) for index, tokens in share.items()]


@contextmanager
def _without_cache(config: Any) -> Iterator[None]:
    if not getattr(config, "use_cache", False):
        yield
        return
    config.use_cache = False
    try:
        yield
    finally:
        config.use_cache = True
