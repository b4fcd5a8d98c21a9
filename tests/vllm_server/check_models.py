"""A trained model, a mixture of experts, and an export, each on a real server of its own."""

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from peft import LoraConfig
from tiny import INST
from vllm_server.measuring import PROMPT, assert_on_policy, grpo, learner_of, step
from vllm_server.real import Real, save_servable

from burnish import InputError, Sequence, VLLMSampler
from burnish.cli import main
from burnish.sampling.vllm import nccl
from burnish.sampling.vllm.connection import choose_sender


@pytest.fixture(scope="module")
def smol():
    return snapshot_download(INST, allow_patterns=["*.json", "*.txt", "model.safetensors"])


def test_grpo_on_a_real_model_with_full_weights(smol, tmp_path):
    with Real(smol) as server:
        trainer = grpo(server, smol, tmp_path, max_steps=3, learning_rate=2e-5)
    assert_on_policy(trainer, 1e-3, "SmolLM2, full, fp32")


def test_grpo_on_a_real_model_with_lora_whose_export_is_then_served(smol, tmp_path):
    with Real(smol, "--dtype float32 --enable-lora") as server:
        trainer = grpo(
            server, smol, tmp_path, peft_config=LoraConfig(target_modules="all-linear"), max_steps=3, learning_rate=3e-3
        )
    assert_on_policy(trainer, 1e-3, "SmolLM2, LoRA, fp32")
    trainer.save_model()
    assert main(["merge", "--model_name_or_path", str(tmp_path), "--output_dir", str(tmp_path / "merged")]) == 0
    tokens = trainer.steps[-1][0].tokens.tolist()
    with Real(tmp_path / "merged") as server:
        served = server.logprobs(tokens)
        chat = server.call("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4})
    sequence = Sequence.from_completion(tokens[:1], tokens[1:])
    first, last = (trainer.learner.forward([sequence], weights=name)[0].logprobs.numpy() for name in "03")
    print(f"\nGAP SmolLM2, merged export, fp32: at most {np.abs(served - last).max():.2g}")
    assert np.abs(served - last).max() < 1e-3 < np.abs(served - first).mean()
    assert chat["choices"][0]["message"]["content"]


def test_grpo_with_lora_on_a_bfloat16_server(tmp_path):
    model, adapter = save_servable(tmp_path / "model"), LoraConfig(lora_alpha=32, target_modules="all-linear")
    with Real(model, "--dtype bfloat16 --enable-lora") as server:
        trainer = grpo(server, model, tmp_path, peft_config=adapter, learning_rate=3e-3)
    assert_on_policy(trainer, 0.2, "tiny, LoRA, bfloat16")


def test_a_model_that_has_no_head_in_vllm_is_served(tmp_path):
    model = save_servable(tmp_path / "model", "gemma2", sliding_window=512, final_logit_softcapping=30.0)
    with Real(model) as server:
        assert_on_policy(grpo(server, model, tmp_path), 1e-3, "tiny Gemma 2, full, fp32")


def test_experts_are_sent_as_vllm_reads_them_and_a_reload_that_garbles_them_is_caught(tmp_path):
    """On a CPU, vLLM packs experts for its kernel at the start and not after a reload, even of its own checkpoint."""
    model = save_servable(tmp_path / "model", "qwen3_moe", moe_intermediate_size=128, initializer_range=0.1)
    step(learner := learner_of(model))
    label = choose_sender(learner.policy, folder=tmp_path, transfer="folder").pack().label
    [scores] = learner.forward([Sequence.from_completion(PROMPT[:1], PROMPT[1:])])
    with Real(next(tmp_path.glob(f"*/{label}")), f"--dtype float32 --tokenizer {model}") as server:
        assert np.abs(server.logprobs(PROMPT) - scores.logprobs.numpy()).max() < 1e-3
        with pytest.raises(InputError, match="differ from the trained model's"):
            VLLMSampler(learner, server.url, weights_dir=tmp_path).__enter__()


def test_a_server_with_wrong_flags_is_told_the_right_ones(tmp_path, monkeypatch):
    model = save_servable(tmp_path / "model")

    def connect(adapter=None, **options):
        VLLMSampler(
            learner_of(model, peft_config=adapter), server.url, weights_dir=tmp_path, timeout=60, **options
        ).__enter__()

    monkeypatch.setattr(nccl, "_require_gpu", lambda _: None)
    monkeypatch.setattr(nccl, "library", lambda: True)
    with Real(model, "--dtype float32 --logprobs-mode raw_logprobs") as server:
        with pytest.raises(InputError, match="--enable-lora --max-lora-rank 16"):
            connect(LoraConfig(r=12))
        with pytest.raises(InputError, match="--weight-transfer-config"):
            connect(weight_transfer="nccl")
        with pytest.raises(InputError, match="--logprobs-mode processed_logprobs"):
            connect()
        with pytest.raises(InputError, match="Another run has replaced the weights"):
            connect(LoraConfig())
