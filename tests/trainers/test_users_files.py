"""burnish replaces or deletes only what the same run wrote, and two runs never mix in one folder."""

import json
import os
from pathlib import Path

import peft
import pytest
from tiny import save_lettered
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

from burnish import InputError
from burnish.training.checkpoint.marker import verify


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_lettered(tmp_path_factory.mktemp("model"))


@pytest.fixture
def out(quiet):
    return Path(quiet["output_dir"])


def plant(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"mine": name}))


def planted(folder):
    """Where each planted file is now."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.read_bytes().startswith(b'{"mine"'))
    return {json.loads(path.read_text())["mine"]: path.relative_to(folder).as_posix() for path in files}


class Doing(TrainerCallback):
    def __init__(self, step, act):
        self.step, self.act = step, act

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == self.step:
            self.act()


@pytest.mark.parametrize("adapted", [False, True])
def test_the_users_files_survive_saves_and_later_runs(sft, out, adapted):
    in_the_way = ["trainer_state.json", "all_results.json", "chat_template.jinja", "adapter_config.json"]
    others = ["vocab.txt", "merges.txt", "model.bin", "critic/notes", "checkpoint-5/notes", ".saving-plans/notes"]
    (others if adapted else in_the_way).append("config.json")
    others.append("record/notes")
    plant(out, *in_the_way, *others)
    for _ in range(2):
        trainer = sft({"peft_config": peft.LoraConfig() if adapted else None}, max_steps=1, save_strategy="steps")
        trainer.train()
        for _ in range(2):
            trainer.save_model()
            trainer.save_state()
            trainer.save_metrics("train", {"loss": 1.0})
        assert planted(out) == {name: name for name in others} | {name: f"set-aside-1/{name}" for name in in_the_way}
    assert {"trainer_state.json", "train_results.json", "README.md"} <= {p.name for p in out.glob("earlier-run-1/*")}
    assert (out / "earlier-run-1/record/steps.jsonl").exists()
    assert not (out / "earlier-run-2").exists()


def test_a_model_that_the_program_saves_before_training_stays_in_every_run(sft, out, caplog):
    for _ in range(2):
        trainer = sft(max_steps=1, save_strategy="steps")
        trainer.model.save_pretrained(out)
        before = (out / "model.safetensors").read_bytes()
        trainer.train()
        assert (out / "model.safetensors").read_bytes() == before
        AutoModelForCausalLM.from_pretrained(out)
    assert {path.name for path in out.glob("earlier-run-*/*")} == {"checkpoint-1", "record"}
    assert "saved model" not in caplog.text


def test_another_tokenizers_files_do_not_change_the_saved_one(sft, out):
    trainer = sft()
    (out / "special_tokens_map.json").write_text('{"eos_token": "k"}')
    (out / "added_tokens.json").write_text('{"hi": 200}')
    trainer.save_model()
    saved, own = AutoTokenizer.from_pretrained(out), trainer.processing_class
    assert (saved.eos_token, len(saved)) == (own.eos_token, len(own))
    assert {path.name for path in out.glob("set-aside-1/*")} == {"special_tokens_map.json", "added_tokens.json"}


def test_a_run_replaces_its_own_model_and_keeps_an_edit_and_another_runs(sft, tmp_path):
    first, second, shared = sft(), sft(), tmp_path / "shared"
    first.save_model(shared)
    first.save_model(shared)
    assert not any(path.is_dir() for path in shared.iterdir())
    plant(shared, "generation_config.json")
    first.save_model(shared)
    assert planted(shared) == {"generation_config.json": "set-aside-1/generation_config.json"}
    second.model.lm_head.weight.data.zero_()
    second.save_model(shared)
    assert not AutoModelForCausalLM.from_pretrained(shared).lm_head.weight.any()
    assert AutoModelForCausalLM.from_pretrained(shared / "earlier-run-1").lm_head.weight.equal(
        first.model.lm_head.weight
    )


def test_a_resumed_run_replaces_its_own_files(sft, out):
    for resume in (None, True):
        trainer = sft(max_steps=2 if resume else 1, save_strategy="steps")
        trainer.train(resume_from_checkpoint=resume)
        trainer.save_model()
        trainer.save_metrics("eval" if resume else "train", {f"{resume}": 1})
    assert {path.name for path in out.iterdir() if path.is_dir()} == {"checkpoint-1", "checkpoint-2", "record"}
    assert json.loads((out / "all_results.json").read_text()) == {"None": 1, "True": 1}


def test_saving_and_rotating_checkpoints_deletes_only_their_own_files(sft, out):
    names = "checkpoint-0/model.safetensors", "checkpoint-1/scores.json", "checkpoint-2/notes"
    sft({"callbacks": [Doing(1, lambda: plant(out, *names))]}, **_ROTATING).train()
    assert planted(out) == {names[0]: names[0]} | {name: f"set-aside-1/{name}" for name in names[1:]}
    assert sorted(path.name for path in out.glob("checkpoint-*")) == ["checkpoint-0", "checkpoint-3"]
    assert verify(out / "checkpoint-3").step == 3


_ROTATING = {"max_steps": 3, "save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}


def test_a_second_run_is_refused_even_if_neither_saves_checkpoints(sft, out):
    second = sft(max_steps=1)

    def intrude():
        with pytest.raises(InputError, match="Another run is training in"):
            second.train()

    sft({"callbacks": [Doing(1, intrude)]}, max_steps=2).train()
    assert [json.loads(line)["step"] for line in (out / "record/steps.jsonl").read_text().splitlines()] == [1, 2]


def test_a_save_into_the_folder_of_a_live_run_goes_beside_it(sft, out):
    fcntl, trainer = pytest.importorskip("fcntl"), sft()
    other = os.open(out, os.O_RDONLY)
    fcntl.flock(other, fcntl.LOCK_EX)
    with pytest.raises(InputError, match=r"Another run is using .* saved in .*earlier-run-1"):
        trainer.save_model()
    os.close(other)
    assert [path.name for path in out.iterdir()] == ["earlier-run-1"]
    assert AutoModelForCausalLM.from_pretrained(out / "earlier-run-1").lm_head.weight.equal(
        trainer.model.lm_head.weight
    )
