"""Builds this rank's part of Megatron's `GPTModel` in the shape of a Hugging Face model, and adds LoRA terms to it."""

import logging
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from burnish.distributed.mesh import Parallel
from burnish.distributed.world import require_group
from burnish.errors import InputError
from burnish.kernels.attention import Attention, Scoring

logging.getLogger(GPTModel.__module__).setLevel(logging.ERROR)  # its notice of deprecation is not for our users


@dataclass(frozen=True)
class AttentionInputs:
    """Where each token is and what it sees. It travels through the layers in place of a mask."""

    attention: Attention
    cos: Tensor
    sin: Tensor


def build_gpt(model: Any, parallel: Parallel, dtype: torch.dtype, device: torch.device) -> Any:
    """Build an empty model. Tied embeddings become two tensors with one master, which spares the stages an exchange."""
    _join(parallel)
    config = _config(model, parallel, dtype)
    layer = get_gpt_layer_local_spec(qk_layernorm=config.qk_layernorm, normalization="RMSNorm")
    layer.submodules.self_attention.submodules.core_attention = _TreeAttention
    gpt = GPTModel(
        config,
        TransformerBlockSubmodules([layer] * (config.num_layers // parallel.pipeline), WrappedTorchNorm),
        vocab_size=model.config.vocab_size + -model.config.vocab_size % parallel.tensor,
        max_sequence_length=model.config.max_position_embeddings,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        position_embedding_type="none",  # the model's own rotary embedding is applied, with whatever scaling it has
    )
    for parameter in gpt.to(device, dtype).requires_grad_(False).parameters():
        parameter.zero_()  # for good, in the vocabulary's padding and in biases that the model lacks
    return gpt


class LowRank(nn.Module):
    """One of peft's terms. `a` is divided like the layer's inputs, or else `b` like its outputs."""

    def __init__(self, linear: Any, width: int, rank: int, scale: float, dropout: float) -> None:
        super().__init__()
        self.a = nn.Parameter(linear.weight.new_zeros(rank, linear.weight.shape[1]), False)
        self.b = nn.Parameter(linear.weight.new_zeros(width, rank), False)
        self._scale, self._dropout, self._group = scale, dropout, linear.tp_group
        self._by_inputs = isinstance(linear, tensor_parallel.RowParallelLinear)

    def forward(self, inputs: Tensor) -> Tensor:
        middle = nn.functional.linear(self._dropped(inputs), self.a)
        if self._by_inputs:
            middle = tensor_parallel.reduce_from_tensor_model_parallel_region(middle, self._group)
        else:
            middle = tensor_parallel.copy_to_tensor_model_parallel_region(middle, self._group)
        return nn.functional.linear(middle, self.b) * self._scale

    def _dropped(self, inputs: Tensor) -> Tensor:
        """The ranks of a layer draw alike, so those with a part of the inputs take that part of a whole mask."""
        if not (self.training and self._dropout):
            return inputs
        parts, part = (self._group.size(), self._group.rank()) if self._by_inputs else (1, 0)
        return inputs * nn.functional.dropout(inputs.new_ones(parts, *inputs.shape), self._dropout)[part]


def add_terms(linear: Any, terms: dict[int, LowRank], widths: list[int], groups: int) -> None:
    """Add `terms` to a layer that fuses several, interleaved in `groups`. Each term's key is the place of its own."""

    def add(_: nn.Module, args: tuple[Tensor], output: tuple[Tensor, Tensor | None]) -> tuple[Tensor, Tensor | None]:
        inputs = args[0]
        parts = [
            terms[place](inputs) if place in terms else inputs.new_zeros(*inputs.shape[:-1], width)
            for place, width in enumerate(widths)
        ]
        fused = torch.cat([part.unflatten(-1, (groups, -1)) for part in parts], -1).flatten(-2)
        return output[0] + fused, output[1]

    linear.terms = nn.ModuleList(terms.values())
    linear.register_forward_hook(add)


class _TreeAttention(nn.Module):
    """Replaces Megatron's core attention, which builds [T, T] scores, and can neither pack nor share a prefix."""

    def __init__(self, **_: Any) -> None:
        super().__init__()

    def forward(self, query: Tensor, key: Tensor, value: Tensor, attention_inputs: AttentionInputs, **_: Any) -> Tensor:
        """[T, 1, heads, D] each -> [T, 1, heads * D]."""
        query, key, value = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
        query, key = apply_rotary_pos_emb(query, key, attention_inputs.cos, attention_inputs.sin)
        output = attention_inputs.attention(self, query, key, value, Scoring(query.shape[-1] ** -0.5))
        return output.flatten(2).transpose(0, 1).contiguous()


def _config(model: Any, parallel: Parallel, dtype: torch.dtype) -> Any:
    config, layer = model.config, model.model.layers[0]
    return TransformerConfig(
        num_layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        ffn_hidden_size=config.intermediate_size,
        num_attention_heads=config.num_attention_heads,
        num_query_groups=config.num_key_value_heads,
        kv_channels=layer.self_attn.head_dim,
        qk_layernorm=hasattr(layer.self_attn, "q_norm"),
        add_qkv_bias=layer.self_attn.q_proj.bias is not None,
        add_bias_linear=layer.self_attn.o_proj.bias is not None or layer.mlp.up_proj.bias is not None,
        normalization="RMSNorm",
        layernorm_epsilon=config.rms_norm_eps,
        gated_linear_unit=True,
        activation_func=nn.functional.silu,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        tensor_model_parallel_size=parallel.tensor,
        pipeline_model_parallel_size=parallel.pipeline,
        bf16=dtype == torch.bfloat16,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        perform_initialization=False,
        calculate_per_token_loss=True,  # so that the schedules do not divide a loss
        cuda_graph_modules=[],  # its own default is deprecated
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",  # the default refuses variable lengths, even without experts
    )


def _join(parallel: Parallel) -> None:
    """Set up Megatron's process groups. They are globals, so all learners of a process share them."""
    require_group()
    if not parallel_state.model_parallel_is_initialized():
        parallel_state.initialize_model_parallel(parallel.tensor, parallel.pipeline)
    tensor = parallel_state.get_tensor_model_parallel_world_size()
    pipeline = parallel_state.get_pipeline_model_parallel_world_size()
    if (tensor, pipeline) != (parallel.tensor, parallel.pipeline):
        raise InputError(
            f"Megatron already runs here with {tensor} tensor-parallel ranks and {pipeline} pipeline stages. "
            "Give every learner of a process the same."
        )
