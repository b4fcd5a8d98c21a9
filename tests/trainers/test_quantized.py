"""An adapter on a quantized base. What needs bitsandbytes is skipped without it."""

import sys

import numpy as np
import peft
import pytest
import torch
import transformers
from reloaded import LONG_ENOUGH, ROWS, assert_as_trained, logits, lora, merged, save_base, trained
from tiny import save_lettered, tiny_model

from burnish import InputError, Learner, Sequence
from burnish.cli import main
from burnish.model.merging import probe

TOKENS = np.array([5, 9, 200, 31, 7, 64])
BITS = {
    "4 bits": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "8 bits": {"load_in_8bit": True, "llm_int8_threshold": 0.0},  # outliers would depend on the tokens beside them
}


@pytest.fixture
def _bitsandbytes(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "kernels", None)  # with it, the import fetches a kernel from the hub
        pytest.importorskip("bitsandbytes")


def qlora(**options):
    config = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    return {"peft_config": config, "quantization_config": transformers.BitsAndBytesConfig(**options)}


def logprobs(trainer):
    return trainer.learner.forward([Sequence.from_completion(TOKENS[:1], TOKENS[1:])])[0].logprobs


def plain_logprobs(model):
    tokens = torch.tensor(TOKENS)
    # In eval mode, bitsandbytes may repack 4-bit layers for a bf16 kernel.
    logits = model.train(getattr(model, "is_loaded_in_4bit", False))(tokens[None]).logits[0, :-1]
    return logits.float().log_softmax(-1).gather(1, tokens[1:, None])[:, 0].detach()


@pytest.mark.usefixtures("_bitsandbytes")
@pytest.mark.parametrize("options", BITS.values(), ids=BITS)
def test_the_adapter_trains_on_the_quantized_model_and_peft_reloads_it(sft, folder, options, caplog):
    def load(**options):
        return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)

    given = qlora(**options)
    trainer = sft(given, max_steps=6, learning_rate=2e-2, per_device_train_batch_size=6)
    base = load(quantization_config=given["quantization_config"], device_map="cpu")
    torch.testing.assert_close(logprobs(trainer), plain_logprobs(base), atol=1e-4, rtol=0)
    assert (logprobs(trainer) - plain_logprobs(load())).abs().max() > 1e-3
    trainer.train()
    assert "will be cast" not in caplog.text
    losses = [entry["loss"] for entry in trainer.state.log_history[:-1]]
    assert losses[-1] < losses[0] - 0.5
    trainer.save_model()
    reloaded = peft.PeftModel.from_pretrained(base, trainer.args.output_dir)
    torch.testing.assert_close(logprobs(trainer), plain_logprobs(reloaded), atol=1e-4, rtol=0)


@pytest.mark.usefixtures("_bitsandbytes")
def test_the_gradient_is_the_plain_models_even_after_a_pass_without_gradients(sft, folder, monkeypatch):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)  # where it would repack the weights
    given = qlora(**BITS["4 bits"]) | {"train_dataset": [{"input_ids": TOKENS.tolist()}]}
    trainer = sft(given, max_steps=1, optim="sgd", learning_rate=1.0, max_grad_norm=0)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=given["quantization_config"])
    plain = peft.get_peft_model(base, given["peft_config"]).train()
    peft.set_peft_model_state_dict(plain, peft.get_peft_model_state_dict(trainer.model))
    plain(torch.tensor(TOKENS)[None], labels=torch.tensor(TOKENS)[None]).loss.backward()
    logprobs(trainer)
    trainer.train()
    for (name, ours), theirs in zip(trainer.model.named_parameters(), plain.parameters(), strict=True):
        if "lora_B" in name:  # which started at zero
            torch.testing.assert_close(-ours, theirs.grad, atol=1e-5, rtol=1e-3)


@pytest.mark.usefixtures("_bitsandbytes")
@pytest.mark.parametrize("bf16", [False, True])
def test_grpo_samples_from_a_quantized_model_and_starts_at_its_reference(grpo, bf16):
    trainer = grpo(qlora(**BITS["4 bits"]), beta=0.1, num_generations=4, per_device_train_batch_size=4, bf16=bf16)
    before = logprobs(trainer)
    trainer.train()
    assert trainer.state.log_history[0]["kl"] == pytest.approx(0, abs=1e-6)
    assert not torch.equal(before, logprobs(trainer))


@pytest.mark.usefixtures("_bitsandbytes")
def test_the_command_trains_in_4_bits_and_goes_on_from_its_adapter(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.jsonl").write_text('{"text": "one two three"}\n')
    flags = ["sft", "--dataset_name", "rows.jsonl", "--max_steps", "1", "--load_in_4bit", "--use_cpu"]
    assert main([*flags, "--model_name_or_path", folder, "--use_peft", "--output_dir", "first"]) == 0
    assert main([*flags, "--model_name_or_path", "first", "--output_dir", "second"]) == 0
    assert (tmp_path / "second/adapter_model.safetensors").is_file()


@pytest.mark.usefixtures("_bitsandbytes")
def test_loaded_weights_that_training_would_skip_are_refused(sft, folder):
    config = transformers.BitsAndBytesConfig(load_in_4bit=True)
    with pytest.raises(InputError, match="Add an adapter"):
        sft({"model": transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)})


@pytest.mark.usefixtures("_bitsandbytes")
@pytest.mark.parametrize("way", ["by name", "as an object", "from packed files"])
def test_quantized_weights_that_are_stored_as_bf16_train_as_those_in_uint8(sft, folder, way, tmp_path):
    def run(storage):
        given = qlora(**BITS["4 bits"], bnb_4bit_quant_storage=storage)
        config = given["quantization_config"]
        if way != "by name":
            load = transformers.AutoModelForCausalLM.from_pretrained
            given["model"] = load(folder, quantization_config=given.pop("quantization_config"), device_map="cpu")
        if way == "from packed files":
            given["model"].save_pretrained(tmp_path / storage)
            given["model"] = load(tmp_path / storage, device_map="cpu")
            given["processing_class"] = transformers.AutoTokenizer.from_pretrained(folder)
        trainer = sft(given, max_steps=2, learning_rate=2e-2, output_dir=str(tmp_path / f"out-{storage}"))
        assert config.bnb_4bit_quant_storage == getattr(torch, storage)
        saved = trained(trainer)
        assert not list(saved.glob("base-*"))
        assert torch.equal(logits(Learner(saved, bf16=False).model), logits(trainer.model))
        return logprobs(trainer)

    assert torch.equal(run("bfloat16"), run("uint8"))


@pytest.mark.usefixtures("_bitsandbytes")
def test_a_quantized_model_stays_whole_under_a_deepspeed_config(sft, caplog):
    zero = {"stage": 2, "offload_optimizer": {"device": "cpu"}}
    sft(qlora(**BITS["4 bits"]), max_steps=1, deepspeed={"zero_optimization": zero}).train()
    assert "each rank holds all of it" in caplog.text


@pytest.mark.usefixtures("_bitsandbytes")
@pytest.mark.parametrize("way", ["by name", "as an object", "on a merged stage", "DoRA"])
def test_merged_qlora_is_the_model_that_was_trained_in_4_bits(sft, way, tmp_path):
    folder = save_lettered(tmp_path / "model", tie_word_embeddings=True)
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    given = {"model": folder, "peft_config": lora(use_dora=way == "DoRA"), "train_dataset": ROWS}
    if way in ("by name", "DoRA"):
        given["quantization_config"] = config
    else:
        given["model"] = transformers.AutoModelForCausalLM.from_pretrained(
            folder, quantization_config=config, device_map="cpu"
        )
    if way == "on a merged stage":
        given["model"] = peft.get_peft_model(given["model"], lora(init_lora_weights=False)).merge_and_unload()
    trainer = sft(given, **LONG_ENOUGH)
    saved = trained(trainer)
    assert len(list(saved.glob("base-*"))) == (way == "on a merged stage")
    assert_as_trained(trainer, merged(saved))
    assert torch.equal(logits(Learner(saved, bf16=False).model), logits(trainer.model))


@pytest.mark.usefixtures("_bitsandbytes")
def test_merged_qlora_in_8_bits_is_near_the_trained_model_and_says_how_near(sft, tmp_path, caplog):
    given, options = save_base(tmp_path / "base", tied=True)
    trainer = sft(given | qlora(**BITS["8 bits"]), **options | LONG_ENOUGH)
    plain = transformers.AutoModelForCausalLM.from_pretrained(merged(saved := trained(trainer)))
    reported = float(caplog.text.rpartition("logits moved by ")[2].split()[0].rstrip("."))
    expected = probe(trainer.model)
    assert reported == pytest.approx(float((probe(plain) - expected).abs().max()), rel=0.5)
    assert reported < 0.1 * expected.abs().max()
    example = (
        (saved / "README.md").read_text().split("```")[1].removeprefix("python").replace('"out"', repr(str(saved)))
    )
    exec(example.replace("model=name", "model=name, max_new_tokens=2"), found := {})
    assert found["generate"].model.is_loaded_in_8bit


def test_quantization_that_cannot_apply_is_refused(sft, folder):
    given, in_kwargs = qlora(load_in_4bit=True), {"quantization_config": {"load_in_4bit": True}}
    with pytest.raises(InputError, match=r"Add an adapter with peft_config \(--use_peft\)"):
        sft(given | {"peft_config": None})
    with pytest.raises(InputError, match="Add an adapter"):
        sft(model_init_kwargs=in_kwargs)
    with pytest.raises(InputError, match="both to the trainer and in model_init_kwargs"):
        sft(given, model_init_kwargs=in_kwargs)
    with pytest.raises(InputError, match="already loaded"):
        sft(given | {"model": tiny_model(), "processing_class": transformers.AutoTokenizer.from_pretrained(folder)})
