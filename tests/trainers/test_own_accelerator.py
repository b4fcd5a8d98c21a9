"""An `accelerate.Accelerator` that a program makes for itself, beside the trainer."""

import os

import accelerate
import pytest
import torch
from accelerate.state import AcceleratorState, GradientState
from paired import OPTIONS, lettered
from tiny import letter_tokenizer
from transformers import TrainingArguments

from burnish import SFTConfig, SFTTrainer


@pytest.fixture(autouse=True)
def _fresh_state():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    yield
    GradientState._reset_state()


def trainer_of(args):
    return SFTTrainer(lettered(), args, train_dataset=[{"text": "a b"}], processing_class=letter_tokenizer())


@pytest.mark.parametrize(
    ("config", "engine"), [(TrainingArguments, None), (SFTConfig, "DEEPSPEED"), (SFTConfig, "FSDP")]
)
def test_one_from_before_the_config_still_works(config, engine, tmp_path, monkeypatch):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=4)
    if engine:
        monkeypatch.setenv(f"ACCELERATE_USE_{engine}", "true")
    args = config(str(tmp_path), **OPTIONS)
    variables = dict(os.environ)
    trainer = accelerator.prepare(trainer_of(args))
    assert not [name for name, _ in os.environ.items() ^ variables.items() if "ACCELERATE" in name or "FSDP" in name]
    trainer.train()
    assert accelerator.prepare(lettered())(torch.tensor([[3, 4]])).logits.shape[:2] == (1, 2)
    assert accelerator.is_main_process and accelerator.gradient_accumulation_steps == 4


def test_one_from_after_the_trainer_chooses_its_own_precision(tmp_path):
    trainer_of(SFTConfig(str(tmp_path), **OPTIONS))
    assert accelerate.Accelerator(cpu=True, mixed_precision="bf16").mixed_precision == "bf16"
