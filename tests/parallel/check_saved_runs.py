"""Trainers on two ranks keep the guarantees of checkpoints and exports."""

import json
import os
import random
import resource
from pathlib import Path

import pytest
import torch
from algorithms.test_every_method import ANSWERED
from hub_stand_in import TOKEN, standing_in
from passing_on import exported
from peft import LoraConfig, PeftModel
from ranks import on_ranks
from resumed import grpo, high_letters, save_smallest
from resuming import Runs, history
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from burnish import InputError, Learner
from burnish.distributed.world import world
from burnish.training.checkpoint.checkpoints import find_checkpoint

HALF = {"per_device_train_batch_size": 2}
LAYOUTS = {"replicated": HALF, "fsdp": HALF | {"fsdp": "full_shard"}, "tensor": {"tensor_parallel_size": 2}}


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Runs(tmp_path)


def adapter(wanted, **options):
    return {"peft_config": LoraConfig(r=4, init_lora_weights=False, **options)} if wanted else {}


def names(folder):
    return sorted(path.name for path in Path(folder).iterdir())


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_from_one_process_to_two_and_back(runs, layout, lora):
    def run(output_dir, options, resumed=None):
        synced = {} if lora else {"sync_ref_model": True, "ref_model_sync_steps": 1}
        trainer = runs("dpo", {"output_dir": output_dir, "max_steps": 3} | synced | options, **adapter(lora))
        before = exported(trainer)
        trainer.train(resume_from_checkpoint=resumed)
        return exported(trainer) - before

    expected = run("one", {})
    on_two = on_ranks(2, lambda: run("two", LAYOUTS[layout], "one/checkpoint-1"))
    for update in (*on_two, run("back", {}, "two/checkpoint-2")):
        assert (update - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize(
    ("layout", "case", "lora"),
    [("replicated", "grpo", False), ("fsdp", "grpo", True), ("tensor", "grpo", False), ("fsdp", "ppo", False)],
)
def test_on_the_same_layout_a_resume_changes_no_bit(runs, layout, case, lora):
    def noisy(completions, **_):
        return [[random.random() for _ in range(1 + world().rank)][-1] for _ in completions]

    def run(output_dir, resumed=None):
        given = adapter(lora, lora_dropout=0.3) | ({"reward_funcs": noisy} if case == "grpo" else {})
        trainer = runs(case, LAYOUTS[layout] | {"output_dir": output_dir}, **given)
        trainer.train(resume_from_checkpoint=resumed)
        return exported(trainer).tolist(), history(trainer)

    for unbroken, resumed in on_ranks(2, lambda: (run("first"), run("second", "first/checkpoint-2"))):
        assert resumed == unbroken


@pytest.mark.parametrize(("layout", "rank"), [("replicated", 0), ("fsdp", 0), ("fsdp", 1)])
def test_one_ranks_full_disk_is_one_error_on_all(runs, layout, rank):
    def work():
        def fill_the_disk(completions, **_):
            if world().rank == rank and trainer.state.global_step:
                resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
            return high_letters(completions)

        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        trainer = grpo("small", "out", reward=fill_the_disk, save_total_limit=1, **LAYOUTS[layout])
        with pytest.raises(InputError, match="Cannot save to out: File too large") as error:
            trainer.train()
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        return str(error.value)

    save_smallest("small")
    assert len(set(on_ranks(2, work))) == 1
    assert names("out") == ["checkpoint-2", "record"]
    assert find_checkpoint(Path("out"), True).step == 2


def test_ranks_that_do_not_share_output_dir_are_refused_before_the_first_step(runs):
    def work():
        Path(own := f"machine-{world().rank}").mkdir()
        os.chdir(own)
        trainer = runs("sft", {"output_dir": "out"})
        with pytest.raises(InputError, match="Rank 1 does not see what rank 0 writes to out"):
            trainer.train()
        return trainer.state.global_step

    assert on_ranks(2, work) == [0, 0]


def test_a_lost_or_altered_shard_shows(runs):
    on_ranks(2, lambda: runs("sft", LAYOUTS["fsdp"] | {"output_dir": "out", "max_steps": 2}).train().global_step)
    first, last = sorted(Path("out/checkpoint-2/learner.shards").iterdir())
    last.write_bytes(last.read_bytes()[:-4] + b"flip")
    assert find_checkpoint(Path("out"), True).step == 1
    first.unlink()
    trainer = runs("sft")
    trainer._optimizations[""].schedule(trainer.learner, trainer.args, 2)
    with pytest.raises(InputError, match="lacks part of"):
        trainer.learner.load("out/checkpoint-2")


def test_rotation_and_the_best_model(runs):
    def work():
        options = {"output_dir": "out", "eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
        options |= {"metric_for_best_model": "loss", "greater_is_better": True, "save_total_limit": 1}
        trainer = runs("sft", LAYOUTS["fsdp"] | options, eval_dataset=ANSWERED[:4])
        trainer.train()
        return exported(trainer), names("out")

    for weights, left in on_ranks(2, work):
        assert left == ["checkpoint-1", "record"]
        best = Learner("out/checkpoint-1", bf16=False).policy.export()
        assert torch.equal(weights, torch.cat([tensor.flatten() for _, tensor in best]))


@pytest.mark.parametrize(
    ("kind", "dtype"), [("full", None), ("full", "bfloat16"), ("lora", None), ("lora on embeddings", None)]
)
def test_a_sharded_model_is_saved_as_one_process_saves_it(runs, kind, dtype):
    def save(folder, options):
        options = options | ({"model_init_kwargs": {"dtype": dtype}} if dtype else {})
        targets = ["q_proj", "o_proj", *["embed_tokens"] * kind.endswith("embeddings")]
        runs("sft", options, **adapter(kind != "full", target_modules=targets)).save_model(folder)

    save("one", {})
    on_ranks(2, lambda: [save(layout, LAYOUTS[layout]) for layout in ("fsdp", "tensor")])
    for layout in ("fsdp", "tensor"):
        assert names(layout) == names("one")
        [file] = Path("one").glob("*.safetensors")
        torch.testing.assert_close(load_file(Path(layout, file.name)), load_file(file), rtol=0, atol=0)
        assert {tensor.dtype for tensor in load_file(file).values()} == {getattr(torch, dtype or "float32")}
        if kind == "full":
            assert json.loads(Path(layout, "config.json").read_text()) == json.loads(
                Path("one/config.json").read_text()
            )
        else:
            PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(runs.model), layout)


def test_a_whole_model_can_be_saved_by_the_first_rank_alone(runs):
    def work():
        trainer = runs("sft", {"output_dir": "out", "max_steps": 1})
        trainer.train()
        if trainer.is_world_process_zero():
            trainer.save_model()
        return world().gather(world().rank)

    assert on_ranks(2, work) == [[0, 1]] * 2
    assert {"model.safetensors", "README.md"} <= set(names("out"))


@pytest.mark.parametrize("layout", ["replicated", "fsdp"])
def test_only_the_first_rank_pushes(runs, monkeypatch, layout):
    def work():
        world()  # the ranks meet first, since the stand-in lets a process reach nothing else
        with standing_in(monkeypatch) as hub:
            options = {"output_dir": "out", "max_steps": 1, "push_to_hub": True, "hub_token": TOKEN}
            trainer = runs("sft", LAYOUTS[layout] | options)
            trainer.train()
            commit = trainer.push_to_hub()
            return commit is not None, trainer.hub_model_id, {name for files in hub.files.values() for name in files}

    (pushed, repo_id, files), other = on_ranks(2, work)
    assert (pushed, repo_id, other) == (True, "me/out", (False, "me/out", set()))
    assert "model.safetensors" in files
    assert not any(name.startswith("learner") for name in files)
