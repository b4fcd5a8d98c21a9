"""A policy that computes with Megatron. Its Hugging Face `model` only holds the weights, and is never run."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from megatron.core.tensor_parallel import gather_from_tensor_model_parallel_region
from torch import Tensor, nn

from burnish.errors import InputError
from burnish.kernels.attention import Window
from burnish.kernels.head import Projection
from burnish.learner.megatron.gpt import AttentionInputs, build_gpt
from burnish.learner.megatron.working_copy import WorkingCopy, spread
from burnish.model.backbone import Backbone
from burnish.model.checks import Capabilities
from burnish.model.layers import ActivationSavings
from burnish.model.layouts import Inputs
from burnish.model.load import base_model
from burnish.model.parallel.gathering import ShardedPolicy, Sharding, skeleton
from burnish.model.rope import RopeScaling
from burnish.model.weights import ShardedWeights
from burnish.sequence import Sequence


class _Head(nn.Module):
    """Computes whole rows of logits, on each tensor-parallel rank of the last stage."""

    def __init__(self, layer: Any, vocab_size: int) -> None:
        super().__init__()
        self.layer, self._vocab_size = layer, vocab_size

    def forward(self, hidden: Tensor) -> Tensor:
        logits = gather_from_tensor_model_parallel_region(self.layer(hidden)[0], self.layer.tp_group)
        return logits[:, : self._vocab_size]


class _Stage(Backbone):
    """This rank's layers. Only on the last stage are their hidden states those that the head reads."""

    def __init__(self, model: Any, gpt: Any, device: torch.device) -> None:
        self.model, self.vocab_size = gpt, model.config.vocab_size
        self.has_router_loss, self.splits = False, True
        self.project = Projection(_Head(gpt.output_layer, self.vocab_size) if gpt.post_process else nn.Identity())
        self._rotary = copy.deepcopy(model.model.rotary_emb).to(device)
        self._rope = RopeScaling(self._rotary)

    def __call__(self, inputs: Inputs, *, router_loss: bool = False) -> tuple[Tensor, None]:
        assert inputs.attention is not None
        like = inputs.tokens.new_empty(0, dtype=self.model.config.params_dtype)
        with self._rope.by_sequence(inputs.lengths):
            attention_inputs = AttentionInputs(inputs.attention(Window()), *self._rotary(like, inputs.positions))
        hidden = self.model(
            inputs.tokens, inputs.positions, attention_inputs, output_processor=lambda hidden_states, **_: hidden_states
        )
        return hidden[:, 0], None


class MegatronPolicy(ShardedPolicy):
    """Computes with Megatron. `model` is on the CPU, where weights under an adapter stay mapped from their files."""

    def __init__(self, model: Any, sharding: Sharding, **options: Any) -> None:
        if (layout := options.get("layout")) not in (None, "tree", "packed"):
            raise InputError(f"The Megatron learner does not support layout={layout!r}. Leave layout unset.")
        mesh, device, dtype, pool = sharding.mesh, sharding.device, sharding.dtype, sharding.pool
        unsharded = skeleton(model)
        self.gpt = build_gpt(base_model(model), mesh.parallel, dtype, device)
        filled = bool(pool)
        if pool is not None:
            for name, parameter in self.gpt.named_parameters():
                parameter.data = pool.setdefault(name, parameter.data)
        if sharding.frozen:  # sharded like masters, which it may be asked to follow
            spread(model, list(model.requires_grad_(False).parameters()), dtype, device)
        else:
            spread(model, [p for p in model.parameters() if p.requires_grad], torch.float32, device)
            for parameter in model.parameters():
                if sharding.align_frozen and not parameter.requires_grad:
                    mesh.world.align(parameter.data)
        weights = ShardedWeights(model)
        self.working = WorkingCopy(model, self.gpt, weights, mesh.world, holds_frozen=filled)
        super().__init__(model, sharding, weights=weights, unsharded=unsharded, **options)
        self.layers = list(self.gpt.decoder.layers)
        self.bytes_per_token = _kept_per_token(self.gpt.config) * dtype.itemsize

    def _check_capabilities(self) -> Capabilities:
        self.backbone = _Stage(base_model(self.model), self.gpt, self.device)
        return Capabilities("tree")

    @contextmanager
    def running(self, *, dropout: bool = False, own_attention: bool = False) -> Iterator[None]:
        """Load the selected weights into the working copy. All ranks must enter together."""
        self.working.hold(self._selected)
        self.gpt.train(dropout)
        yield

    def pass_on(self, sequences: list[Sequence], savings: ActivationSavings) -> Tensor:
        """Compute the [T, 1, H] hidden states that a stage before the last hands to the next."""
        return self.hidden_states(sequences, savings)[0][:, None]


def _kept_per_token(config: Any) -> int:
    """Estimate the numbers a rank keeps for the backward pass. The first stage has a micro-batch for each stage."""
    heads = (config.num_attention_heads + 2 * config.num_query_groups) * config.kv_channels
    divided = (4 * config.ffn_hidden_size + 4 * heads) // config.tensor_model_parallel_size
    return config.num_layers * (6 * config.hidden_size + divided)
