"""Says which models Megatron's GPT can compute exactly, and where their weights go. It must not import Megatron."""

from collections.abc import Mapping
from importlib.metadata import distributions
from typing import Any, Literal, NoReturn

import torch
from torch import nn

from burnish.distributed.mesh import Parallel
from burnish.errors import InputError
from burnish.model.load import base_model, has_adapter, has_scalar_head

# Which dimension of a weight the tensor-parallel ranks divide. "heads" is a norm that each applies to its own heads.
Split = Literal["outputs", "inputs", "heads", "none"]
Names = Mapping[str, tuple[Split, tuple[str, ...]]]  # Megatron's module -> the modules that it fuses, in order

ARCHITECTURES = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")
FUSED_BY_HEAD = "self_attention.linear_qkv"  # each key-value head lies beside its queries
FIRST_STAGE: Names = {"embedding.word_embeddings": ("outputs", ("model.embed_tokens",))}
LAYER: Names = {
    "input_layernorm": ("none", ("input_layernorm",)),
    FUSED_BY_HEAD: ("outputs", ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")),
    "self_attention.linear_proj": ("inputs", ("self_attn.o_proj",)),
    "pre_mlp_layernorm": ("none", ("post_attention_layernorm",)),
    "mlp.linear_fc1": ("outputs", ("mlp.gate_proj", "mlp.up_proj")),
    "mlp.linear_fc2": ("inputs", ("mlp.down_proj",)),
}
HEAD_NORMS: Names = {
    "self_attention.q_layernorm": ("heads", ("self_attn.q_norm",)),
    "self_attention.k_layernorm": ("heads", ("self_attn.k_norm",)),
}
LAST_STAGE: Names = {"decoder.final_layernorm": ("none", ("model.norm",)), "output_layer": ("outputs", ("lm_head",))}


def require_engine(parallel: Parallel, device: torch.device) -> None:
    if parallel.shard or parallel.cpu_offload or parallel.replicas > 1:
        refuse("FSDP or its offloading")
    if not any(distributions(name="megatron-core")):
        raise InputError("The Megatron learner needs Python 3.12 or newer, and: pip install 'burnish[megatron]'")
    try:
        current = torch.device(torch.cuda.current_device())
    except (AssertionError, RuntimeError):  # torch was built without CUDA, or finds no GPU
        current = None
    if device != current:
        raise InputError(f"Megatron computes on the current CUDA device, not on {device}. Use the torch learner.")


def require_supported(model: Any, parallel: Parallel) -> None:
    inner = base_model(model)
    kind, config = type(inner), inner.config
    if has_scalar_head(model):
        refuse("a model with a scalar head, such as a reward model or a critic")
    if kind.__name__ not in ARCHITECTURES or not kind.__module__.startswith("transformers.models."):
        refuse(f"{kind.__module__}.{kind.__name__}, only transformers' own {', '.join(ARCHITECTURES)}")
    if getattr(model, "is_quantized", False):
        refuse("a quantized model")
    for name in ("sliding_window", "attention_dropout"):
        if value := getattr(config, name, None):
            refuse(f"{name}={value}")
    if config.hidden_act != "silu":
        refuse(f"hidden_act={config.hidden_act!r}")
    for name, count, ranks in (
        ("num_key_value_heads", parallel.tensor, "tensor-parallel ranks"),
        ("intermediate_size", parallel.tensor, "tensor-parallel ranks"),
        ("num_hidden_layers", parallel.pipeline, "pipeline stages"),
    ):
        if (size := getattr(config, name)) % count:
            raise InputError(f"The model's {name}={size} cannot be divided among {count} {ranks}. Use a divisor of it.")
    if has_adapter(model):
        _require_plain_lora(model)


def adapter_of(module: Any) -> str | None:
    """Return the name of the adapter that adds a term to this module's output."""
    return next((name for name in getattr(module, "active_adapters", ()) if name in module.lora_A), None)


def _require_plain_lora(model: Any) -> None:
    from peft.tuners import lora
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    for name, module in model.named_modules():
        if isinstance(module, AuxiliaryTrainingWrapper):
            refuse(f"modules_to_save or trainable_token_indices, as on {name}")
        if not isinstance(module, BaseTunerLayer):
            continue
        if type(module) is not lora.Linear or not isinstance(module.base_layer, nn.Linear):
            refuse(f"adapters other than LoRA on linear layers, such as the one on {name}")
        if module.lora_variant or any(module.lora_bias.values()):
            refuse("use_dora, lora_bias or another variant of LoRA")
        if len(module.active_adapters) > 1 or module.merged or module.disable_adapters:
            refuse("adapters that are merged, disabled or active together")


def refuse(what: str) -> NoReturn:
    raise InputError(f"The Megatron learner does not support {what}. Use the torch learner.")
