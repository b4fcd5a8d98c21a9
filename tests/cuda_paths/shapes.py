"""Models with the shapes of real ones. On the stand-in their weights take neither memory nor time."""

import numpy as np
import peft
import torch
import transformers

from burnish.sequence import Sequence

CUDA = torch.device("cuda", 0)


def _shape(family, hidden, inner, layers, heads, kv_heads, head_dim, **more):
    return {
        "model_type": family,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "vocab_size": 151936,
        "tie_word_embeddings": True,
        "max_position_embeddings": 40960,
        "pad_token_id": None,
    } | more


SHAPES = {
    "smollm2-135m": _shape("llama", 576, 1536, 30, 9, 3, 64, vocab_size=49152),
    "qwen3-0.6b": _shape("qwen3", 1024, 3072, 28, 16, 8, 128),
    "qwen3-1.7b": _shape("qwen3", 2048, 6144, 28, 16, 8, 128),
    "qwen3-4b": _shape("qwen3", 2560, 9728, 36, 32, 8, 128),
    "qwen3-8b": _shape("qwen3", 4096, 12288, 36, 32, 8, 128, tie_word_embeddings=False),
    "qwen3-moe": _shape("qwen3_moe", 2048, 6144, 2, 32, 4, 128, num_experts=128, moe_intermediate_size=768),
    "gemma3-1b": _shape("gemma3_text", 1152, 6912, 26, 4, 1, 256, vocab_size=262144, sliding_window=512),
}


def shaped_model(name, dtype=torch.float32, device=CUDA, **changes):
    """`changes` go to the config, as in `num_hidden_layers=1`."""
    config = transformers.AutoConfig.for_model(**SHAPES[name] | changes)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def in_four_bits(name, dtype):
    """As transformers leaves a model under `load_in_4bit`, with NF4 and nested quantization."""
    from bitsandbytes.nn import Linear4bit, Params4bit  # its import starts CUDA

    model, packed = shaped_model(name, dtype, "meta"), {}
    layers = model.model.layers
    for path, linear in list(layers.named_modules()):
        if isinstance(linear, torch.nn.Linear):
            layer = packed[path] = Linear4bit(linear.in_features, linear.out_features, False, dtype, device="meta")
            weight = torch.empty_like(linear.weight, device=CUDA)
            layer.weight = Params4bit(weight, requires_grad=False, quant_type="nf4", module=layer).to(CUDA)
            layers.set_submodule(path, torch.nn.Identity())
    model.to_empty(device=CUDA).tie_weights()
    for path, layer in packed.items():
        layers.set_submodule(path, layer)
    model.is_quantized = model.is_loaded_in_4bit = True
    return model


def lora():
    return peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")


def chats(count, prompt, answer, *, shared=False):
    """Sequences of random ids, with `prompt` and `answer` tokens each. If `shared`, all have the same prompt."""
    rng = np.random.default_rng(0)
    stems = rng.integers(1, 1000, (count, prompt))
    made = [Sequence.from_completion(stems[0] if shared else stem, rng.integers(1, 1000, answer)) for stem in stems]
    return [sequence.with_columns(weights=1, advantages=1) for sequence in made]
