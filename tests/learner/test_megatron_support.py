"""What the Megatron learner refuses. None of it needs Megatron."""

import pytest
from peft import IA3Config, LoraConfig, get_peft_model
from tiny import tiny_model
from transformers import LlamaForSequenceClassification

from burnish import Learner, Parallel
from burnish.errors import InputError
from burnish.learner.megatron.support import require_supported


@pytest.mark.parametrize(
    ("architecture", "options", "ranks", "words"),
    [
        ("gemma2", {}, {}, "Gemma2ForCausalLM"),
        ("qwen3_moe", {}, {}, "Qwen3MoeForCausalLM"),
        ("mistral", {"sliding_window": 5}, {}, "sliding_window=5"),
        ("llama", {"attention_dropout": 0.1}, {}, "attention_dropout=0.1"),
        ("llama", {"hidden_act": "gelu"}, {}, "hidden_act='gelu'"),
        ("llama", {}, {"tensor": 4}, "num_key_value_heads=2"),
        ("llama", {"intermediate_size": 47}, {"tensor": 2}, "intermediate_size=47"),
        ("llama", {}, {"pipeline": 3}, "num_hidden_layers=2"),
    ],
)
def test_a_model_that_megatron_would_compute_otherwise_is_refused(architecture, options, ranks, words):
    with pytest.raises(InputError, match=words):
        require_supported(tiny_model(architecture, **options), Parallel(engine="megatron", **ranks))


@pytest.mark.parametrize(
    ("adapter", "words"),
    [
        (LoraConfig(use_dora=True), "use_dora"),
        (LoraConfig(modules_to_save=["lm_head"]), "modules_to_save"),
        (LoraConfig(target_modules=["embed_tokens"]), "embed_tokens"),
        (IA3Config(), "other than LoRA"),
    ],
)
def test_an_adapter_other_than_plain_lora_is_refused(adapter, words):
    with pytest.raises(InputError, match=words):
        require_supported(get_peft_model(tiny_model(), adapter), Parallel(engine="megatron"))


def test_a_scalar_head_is_refused():
    model = LlamaForSequenceClassification(tiny_model(num_labels=1).config)
    with pytest.raises(InputError, match="scalar head"):
        require_supported(model, Parallel(engine="megatron"))


@pytest.mark.parametrize(("options", "words"), [({"shard": True}, "FSDP"), ({}, r"burnish\[megatron\]|CUDA device")])
def test_the_engine_is_refused_before_any_model_is_loaded(options, words):
    with pytest.raises(InputError, match=words):
        Learner("no-such-folder", device="cpu", parallel=Parallel(engine="megatron", **options))
