"""A model is exported in the dtype that its user chose, while checkpoints and the live model stay exact."""

import json
import logging
import re
from pathlib import Path

import peft
import pytest
import torch
from pictured import save_seeing, small_processor
from safetensors.torch import load_file
from tiny import save_lettered
from transformers import AutoModelForCausalLM

import burnish
from burnish.cli import main

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
IN_BF16 = {"model_init_kwargs": {"dtype": "bfloat16"}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model whose files are in bf16, as most published ones are."""
    made = save_lettered(tmp_path_factory.mktemp("model"), tie_word_embeddings=True)
    AutoModelForCausalLM.from_pretrained(made, dtype=BF16).save_pretrained(made)
    return made


def stored(folder, file="model.safetensors"):
    return load_file(Path(folder) / file)


def dtypes(folder, file="model.safetensors"):
    return {tensor.dtype for tensor in stored(folder, file).values()}


def config_of(folder):
    return json.loads((Path(folder) / "config.json").read_text())


def reports(caplog):
    return [record for record in caplog.records if "rounded" in record.getMessage()]


@pytest.mark.parametrize(
    ("options", "loaded_in", "expected"),
    [
        ({}, None, FP32),
        (IN_BF16, None, BF16),
        ({"model_init_kwargs": {"dtype": "auto"}}, None, BF16),
        ({"model_init_kwargs": {"torch_dtype": FP16}}, None, FP16),
        ({}, FP16, FP16),
        ({}, FP32, FP32),
    ],
)
def test_unset_it_is_the_dtype_that_the_user_gave(sft, folder, options, loaded_in, expected, tmp_path):
    given = {"model": AutoModelForCausalLM.from_pretrained(folder, dtype=loaded_in)} if loaded_in else {}
    sft(given, **options).save_model(tmp_path / "saved")
    assert dtypes(tmp_path / "saved") == {expected}
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "saved").dtype == expected


def test_only_the_export_is_rounded_and_the_report_measures_that(sft, tmp_path, caplog):
    trainer = sft(**IN_BF16, max_steps=2, learning_rate=2e-5, save_strategy="steps")
    live, before = trainer.model, {name: p.detach().clone() for name, p in trainer.model.named_parameters()}
    trainer.train()
    exact, checkpoint = dict(live.named_parameters()), Path(trainer.args.output_dir) / "checkpoint-2"
    trainer.save_model(tmp_path / "saved")

    saved, kept = stored(tmp_path / "saved"), stored(checkpoint)
    assert saved.keys() == exact.keys() and "lm_head.weight" not in saved
    for name, parameter in live.named_parameters():
        assert parameter is exact[name] and parameter.dtype == FP32 and torch.equal(kept[name], parameter)
        assert saved[name].dtype == BF16 and torch.equal(saved[name], parameter.to(BF16))
    assert live.lm_head.weight is live.model.embed_tokens.weight
    assert (config_of(tmp_path / "saved")["dtype"], config_of(checkpoint)["dtype"]) == ("bfloat16", "float32")
    assert "float32" in str(live.config.dtype)

    def distance(other):
        return torch.cat([(other[name] - kept[name]).flatten() for name in kept]).norm().item()

    [report] = reports(caplog)
    told = float(re.search(r"([\d.]+)%", report.getMessage())[1]) / 100
    assert told == pytest.approx(distance(saved) / distance(before), rel=0.05)
    assert report.levelno == logging.WARNING and "save_dtype" in report.getMessage()

    trainer.args.save_dtype = "float32"
    trainer.save_model(tmp_path / "exact")
    assert distance(stored(tmp_path / "exact")) == 0 and len(reports(caplog)) == 1


def test_an_override_writes_exact_checkpoints_and_a_rounded_export(folder, quiet):
    class Own(burnish.SFTTrainer):
        def save_model(self, output_dir=None):
            super().save_model(output_dir)

    args = burnish.SFTConfig(**quiet | {"max_steps": 1, "save_strategy": "steps", "save_dtype": "bfloat16"})
    trainer = Own(folder, args, train_dataset=[{"text": "abc"}])
    trainer.train()
    assert dtypes(Path(args.output_dir) / "checkpoint-1") == {FP32}
    trainer._publisher.export(Path(args.output_dir), trainer._own_save())  # as push_to_hub does
    assert dtypes(args.output_dir) == {BF16}


def test_an_adapter_is_rounded_only_when_asked_and_a_merged_model_too(sft, tmp_path):
    adapter = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    trainer, file = sft({"peft_config": adapter}, **IN_BF16), "adapter_model.safetensors"
    trainer.save_model(tmp_path / "exact")
    assert dtypes(tmp_path / "exact", file) == {FP32}

    trainer.args.save_dtype = "float16"
    trainer.save_model(tmp_path / "rounded")
    expected = {name: tensor.half() for name, tensor in stored(tmp_path / "exact", file).items()}
    torch.testing.assert_close(stored(tmp_path / "rounded", file), expected, rtol=0, atol=0)
    peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "rounded")

    trainer.model = trainer.model.merge_and_unload()
    trainer.save_model(tmp_path / "merged")
    assert dtypes(tmp_path / "merged") == {FP16}


@pytest.mark.parametrize(("dtype", "kept"), [("bfloat16", {"embed_tokens"}), ("float16", {"embed_tokens", "norm"})])
def test_what_transformers_keeps_in_fp32_stays_so(sft, dtype, kept, tmp_path):
    trainer = sft(save_dtype=dtype)
    trainer.model._keep_in_fp32_modules_strict, trainer.model._keep_in_fp32_modules = {"embed_tokens"}, {"model.norm"}
    trainer.save_model(tmp_path / "saved")
    assert {name.split(".")[-2] for name, t in stored(tmp_path / "saved").items() if t.dtype == FP32} == kept
    assert config_of(tmp_path / "saved")["dtype"] == dtype


def test_every_part_of_a_config_states_the_dtype(sft, tmp_path):
    save_seeing(tmp_path / "model", small_processor())
    sft({"model": str(tmp_path / "model")}, save_dtype="bfloat16").save_model(tmp_path / "saved")
    config = config_of(tmp_path / "saved")
    assert {part["dtype"] for part in (config, config["text_config"], config["vision_config"])} == {"bfloat16"}


def test_an_overflow_is_refused_and_leaves_the_earlier_save(sft, tmp_path):
    trainer = sft(save_dtype="float16")
    trainer.save_model(tmp_path / "saved")
    trainer.model.model.norm.weight.data[3] = -7e4
    with pytest.raises(burnish.InputError, match=r"model.norm.weight holds 7e\+04.*save_dtype"):
        trainer.save_model(tmp_path / "saved")
    assert trainer.model.dtype == FP32 and stored(tmp_path / "saved")["model.norm.weight"].isfinite().all()


def test_the_command_saves_in_the_dtype_of_its_flag(folder, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"text": "abc"}\n')
    flags = ["--model_name_or_path", str(folder), "--dataset_name", str(tmp_path / "rows.jsonl"), "--max_steps", "1"]
    assert main(["sft", *flags, "--output_dir", str(tmp_path / "out"), "--dtype", "bfloat16"]) == 0
    assert (dtypes(tmp_path / "out"), dtypes(tmp_path / "out/checkpoint-1")) == ({BF16}, {FP32})
