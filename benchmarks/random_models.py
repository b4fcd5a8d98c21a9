"""Random models in the shapes of real ones, and a tokenizer for them. Nothing is downloaded."""

import json

import tokenizers
import torch
import transformers
from workloads import VOCABULARY


def _shape(hidden, inner, layers, heads, kv_heads, head_dim, vocabulary, **more):
    return {
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "vocab_size": vocabulary,
        "tie_word_embeddings": True,
        "max_position_embeddings": 40960,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
        **more,
    }


# Published models, each with transformers' name for its architecture. The mixture has only two of its layers.
PUBLISHED = {
    "smollm2-135m": ("llama", _shape(576, 1536, 30, 9, 3, 64, 49152)),
    "qwen3-0.6b": ("qwen3", _shape(1024, 3072, 28, 16, 8, 128, 151936)),
    "qwen3-1.7b": ("qwen3", _shape(2048, 6144, 28, 16, 8, 128, 151936)),
    "qwen3-4b": ("qwen3", _shape(2560, 9728, 36, 32, 8, 128, 151936)),
    "qwen3-8b": ("qwen3", _shape(4096, 12288, 36, 32, 8, 128, 151936, tie_word_embeddings=False)),
    "qwen3-moe": ("qwen3_moe", _shape(2048, 6144, 2, 32, 4, 128, 151936, num_experts=128, moe_intermediate_size=768)),
    "gemma3-1b": ("gemma3_text", _shape(1152, 6912, 26, 4, 1, 256, 262144, sliding_window=512)),
}
# What the benchmarks run, by architecture. Windows are short, so that every test sequence outgrows them.
SHAPES = {
    **dict([PUBLISHED["smollm2-135m"], PUBLISHED["qwen3-0.6b"]]),
    # The caps are low enough to bend the logits of random weights.
    "gemma2": _shape(
        1152, 4608, 4, 4, 2, 256, 65536, sliding_window=96, attn_logit_softcapping=1.0, final_logit_softcapping=4.0
    ),
    "gpt_oss": _shape(1024, 1024, 4, 16, 2, 64, 65536, sliding_window=96, num_local_experts=4, num_experts_per_tok=2),
    "qwen3_moe": _shape(
        1024, 3072, 8, 16, 4, 128, 151936, num_experts=32, num_experts_per_tok=4, moe_intermediate_size=512
    ),
}
# Heads keep their number and size, which choose the attention kernels.
TINY = {"hidden_size": 144, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 512}
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def random_model(architecture, *, small=False, **changes):
    """In fp32, on the GPU if there is one, and with the same weights at every call."""
    shape = SHAPES[architecture] | changes
    if small:
        shape |= TINY | ({"moe_intermediate_size": 16} if "moe_intermediate_size" in shape else {})
    config = transformers.AutoConfig.for_model(architecture, **shape)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def published_config(name, **changes):
    architecture, sizes = PUBLISHED[name]
    return transformers.AutoConfig.for_model(architecture, **sizes | changes)


def shaped_model(name, dtype=torch.float32, device="cuda", **changes):
    """`changes` go to the config, as in `num_hidden_layers=1`."""
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(published_config(name, **changes), dtype=dtype)


def in_four_bits(name, dtype, **changes):
    """As transformers leaves a model under `load_in_4bit`, with NF4 and nested quantization."""
    from bitsandbytes.nn import Linear4bit, Params4bit  # its import starts CUDA

    model, packed = shaped_model(name, dtype, "meta", **changes), {}
    layers = model.model.layers
    for path, linear in list(layers.named_modules()):
        if isinstance(linear, torch.nn.Linear):
            layer = packed[path] = Linear4bit(linear.in_features, linear.out_features, False, dtype, device="meta")
            weight = torch.empty_like(linear.weight, device="cuda").normal_(std=0.02)
            layer.weight = Params4bit(weight, requires_grad=False, quant_type="nf4", module=layer).to("cuda")
            layers.set_submodule(path, torch.nn.Identity())
    model.to_empty(device="cuda").init_weights()
    for path, layer in packed.items():
        layers.set_submodule(path, layer)
    model.is_quantized = model.is_loaded_in_4bit = True
    return model


def word_tokenizer(size):
    """Byte-level BPE, with ChatML and one token for each word of the workloads. Made-up words fill it to `size`."""
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(
        [f" {VOCABULARY}", *VOCABULARY.split(), "user", "assistant"],
        min_frequency=1,
        show_progress=False,
        special_tokens=["<|im_end|>", "<|im_start|>", "<|pad|>"],
    )
    spec = json.loads(backend.to_str())
    words = spec["model"]["vocab"]
    words |= {f"Ġw{index}": index for index in range(len(words), size)}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(json.dumps(spec)),
        eos_token="<|im_end|>",
        pad_token="<|pad|>",
        chat_template=_TEMPLATE,
    )


def save_random(folder, *, small=False):
    """Save a model of Qwen3-0.6B's shape in bf16, as the real one is stored, with its tokenizer."""
    model = random_model("qwen3", small=small, eos_token_id=0)
    model.bfloat16().save_pretrained(folder)
    word_tokenizer(model.config.vocab_size).save_pretrained(folder)
    return str(folder)
