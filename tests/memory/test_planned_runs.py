"""What the plan does to runs and to `burnish inspect`."""

import json
import platform
from dataclasses import replace

import pytest
import torch
import transformers
from memory.test_planner import config_of
from peft import LoraConfig
from resuming import Runs, assert_same, checkpoint, weights
from tiny import letter_tokenizer, tiny_model

from burnish import InputError, SFTConfig, SFTTrainer
from burnish.cli import main
from burnish.model.hardware import keep_freed_memory
from burnish.model.memory import limits
from burnish.model.memory.machine import Machine
from burnish.trainers import description

ROWS = [{"prompt": "abc" * 200 + "de"[row % 2] * row, "completion": "fgh" * 30} for row in range(8)]


@pytest.fixture
def weightless(tmp_path):
    """Qwen3-8B's config, and a tokenizer."""
    config_of("8b").save_pretrained(folder := tmp_path / "large")
    letter_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def memory(monkeypatch):
    """Sets the bytes that are free, whatever the process holds."""

    def set_to(free, reclaimable=2**40):
        monkeypatch.setattr(Machine, "present", lambda *_: Machine("cpu", free, reclaimable=reclaimable))

    return set_to


def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_looked_for(weightless, memory, tmp_path):
    memory(32 * 2**30, reclaimable=0)
    args = SFTConfig(tmp_path / "out", use_cpu=True, bf16=False)
    with pytest.raises(InputError, match=r"large does not fit.* 698 tokens takes at least 12\d.* LoRA in 4 bits"):
        SFTTrainer(weightless, args, train_dataset=ROWS)


def test_an_object_is_refused_only_by_train_and_for_what_is_then_trained(memory, tmp_path):
    def build(**more):
        args = SFTConfig(tmp_path / "out", use_cpu=True, bf16=False, max_steps=1, save_strategy="no")
        return SFTTrainer(model, args, train_dataset=[{"text": "ab"}], processing_class=letter_tokenizer(), **more)

    model = tiny_model(hidden_size=256, intermediate_size=512)
    memory(6 * model.num_parameters(), reclaimable=0)  # for the gradients, and not for Adam's state
    trainer = build()
    with pytest.raises(InputError, match="does not fit in memory"):
        trainer.train()
    build(optimizers=(torch.optim.AdamW(model.lm_head.parameters()), None)).train()
    trainer.model.model.layers.requires_grad_(False)
    trainer.optimizer = trainer.lr_scheduler = None
    assert trainer.train().global_step == 1


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is told to keep freed memory")
def test_memory_that_an_earlier_run_has_freed_counts_as_free():
    keep_freed_memory()
    before = Machine.present(torch.device("cpu")).used
    tensor = torch.ones(2**26)
    assert Machine.present(torch.device("cpu")).used > before + tensor.nbytes / 2
    del tensor
    assert Machine.present(torch.device("cpu")).used < before + 2**26


def test_a_checkpoint_from_before_fp16_resumes_in_it_with_a_notice(tmp_path, monkeypatch, caplog):
    def build(**options):
        model = transformers.AutoModelForCausalLM.from_pretrained(runs.model)
        model.lm_head.weight.data[1::2] *= 1e-5  # which fp16 rounds
        if options:
            model.half()
        return runs("sft", {"max_steps": 2} | options, model=model, peft_config=LoraConfig())

    def without_precision(*arguments):
        described = describe(*arguments)
        del described["given"]["options"]["precision"]
        described["given"]["weights"] = {name: both.split()[0] for name, both in described["given"]["weights"].items()}
        return described

    runs, describe = Runs(tmp_path), description.describe_run
    with monkeypatch.context() as patch:
        patch.setattr(description, "describe_run", without_precision)
        (earlier := build()).train()
    assert build(fp16=True).train(resume_from_checkpoint=checkpoint(earlier, 1)).global_step == 2
    assert "precision" in caplog.text


def test_a_teacher_is_counted_before_the_student_is_loaded(weightless, memory, tmp_path):
    memory(16 * 2**30, reclaimable=0)
    with pytest.raises(InputError, match=r"model does not fit.* beside the run's other models, takes at least 30\.\d"):
        Runs(tmp_path)("distillation", teacher_model=weightless)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--gpu_memory 80", "the optimizer on the host (91.5 GiB)"),
        ("--gpu_memory 24", "does not fit in memory"),
        ("--gpu_memory 24 --use_peft --json", "of 23.5 GiB"),
        ("--gpu_memory 10 --use_peft --load_in_4bit", "layers recomputed"),
        ("--gpu_memory 80 --use_peft --packing --max_length 1500 --per_device_train_batch_size 2", "to 3,000 tokens"),
        ("--gpu_memory 80 --use_peft --packing --packing_strategy wrapped --max_length 100", "to 800 tokens"),
        ("--gpu_memory 40 --num_processes 8", "the weights sharded"),
    ],
)
def test_inspect_shows_the_plan_or_the_refusal_for_a_gpu(weightless, flags, said, tmp_path, capsys, caplog):
    (rows := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    assert main(["inspect", "--model_name_or_path", weightless, "--dataset_name", str(rows), *flags.split()]) == 0
    assert said in " ".join((caplog.text if "--json" in flags else capsys.readouterr().out).split())


@pytest.fixture
def runs(tmp_path):
    built = Runs(tmp_path, max_position_embeddings=1024)
    return lambda **options: built("sft", {"max_steps": 2, "bf16": True} | options, train_dataset=ROWS)


@pytest.mark.parametrize("option", ["activation_checkpointing", "activation_offloading", "optimizer_offloading"])
def test_a_run_resumes_bit_for_bit_under_other_savings(runs, option):
    (unbroken := runs()).train()
    (resumed := runs(**{option: True})).train(resume_from_checkpoint=checkpoint(unbroken, 1))
    assert resumed.learner.memory.plan.savings.recomputed or resumed.learner.is_offloaded
    assert_same(resumed, unbroken)


def test_a_run_that_must_tile_where_the_saved_one_did_not_says_that_its_bits_differ(runs, memory, monkeypatch, caplog):
    monkeypatch.setitem(limits.DEVICES, "cpu", replace(limits.DEVICES["cpu"], mlp_tile=64, logits=(2**10,)))
    (unbroken := runs()).train()
    planner = unbroken.learner.memory.planner
    for free in range(0, 10**7, 10**4):
        if replace(planner, machine=Machine("cpu", free), held=0).plan().fits:
            break
    memory(free + 10**4)
    (tiled := runs()).train(resume_from_checkpoint=checkpoint(unbroken, 1))
    assert tiled.learner.memory.plan.savings.mlp_tile
    assert "cannot repeat the last bits" in caplog.text
    torch.testing.assert_close(weights(tiled), weights(unbroken), atol=0.02, rtol=0)


def test_a_run_that_tiled_goes_on_tiling_where_memory_is_plentiful(runs, memory, monkeypatch):
    monkeypatch.setitem(limits.DEVICES, "cpu", replace(limits.DEVICES["cpu"], mlp_tile=64))
    memory(0)
    (unbroken := runs()).train()
    memory(2**40)
    (resumed := runs()).train(resume_from_checkpoint=checkpoint(unbroken, 1))
    assert resumed.learner.memory.plan.savings.mlp_tile
    assert_same(resumed, unbroken)
