"""Tiny random models of real architectures, and the real tokenizers that tests pair them with."""

import string

import tokenizers
import torch
import transformers

INST = "HuggingFaceTB/SmolLM2-135M-Instruct"
BASE = "HuggingFaceTB/SmolLM2-135M"
VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
GPT2 = "openai-community/gpt2"

_SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_GROUPED = _SHAPE | {"num_key_value_heads": 2, "head_dim": 8}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_LINEAR = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "shared_expert_intermediate_size": 16,
}
ARCHITECTURES = {
    "llama": _GROUPED,
    "qwen3": _GROUPED,
    "gemma2": _GROUPED | {"sliding_window": 5, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    "qwen3_moe": _GROUPED | _EXPERTS,
    "lfm2": _SHAPE | {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]},
    "qwen3_next": _GROUPED | _EXPERTS | _LINEAR | {"layer_types": ["linear_attention", "full_attention"]},
    "gpt_oss": _GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 5},
}


def tiny_model(architecture="llama", *, vocab_size=64, seed=0, **options):
    """A two-layer fp32 model, with weights large enough that a wrong mask or position shows."""
    defaults = {"initializer_range": 0.2, "bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    options = defaults | ARCHITECTURES.get(architecture, _GROUPED) | options
    config = transformers.AutoConfig.for_model(architecture, vocab_size=vocab_size, **options)
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def save_tiny(folder, tokenizer_name=INST, architecture="llama", **options):
    """Save a tiny model with a real tokenizer, and return the folder's name."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name)
    options = {"eos_token_id": tokenizer.eos_token_id, "tie_word_embeddings": True} | options
    tiny_model(architecture, vocab_size=len(tokenizer), **options).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def letter_tokenizer(end_id=0):
    """One token for each letter, a ChatML template, and no pad token. Its models run many times faster than INST's."""
    tokens = ["<|im_start|>", "¿", *string.printable]
    tokens.insert(end_id, "<|im_end|>")
    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="¿"))
    backend.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", extra_special_tokens=["<|im_start|>"]
    )
    tokenizer.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    return tokenizer


def save_lettered(folder, architecture="llama", *, end_id=0, **options):
    """Save a tiny model with `letter_tokenizer`, and return the folder's name."""
    tokenizer = letter_tokenizer(end_id)
    tiny_model(architecture, vocab_size=len(tokenizer), eos_token_id=end_id, **options).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
