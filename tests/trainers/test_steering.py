"""Hooks, callbacks and overrides steer a trainer as they steer TRL's, on a model of one token for each letter."""

import gc
import json
import weakref
from pathlib import Path

import pytest
import torch
import transformers
import trl
from datasets import Dataset
from hub_stand_in import standing_in
from peft import LoraConfig, PeftModel
from plain import distance, flat_weights
from resuming import assert_same
from steered import (
    OPTIONS,
    ROWS,
    Builder,
    after,
    bias_logits,
    check_steering,
    clamp,
    double_output,
    edited,
    freeze,
    on,
    shrink,
    unfreeze,
    unfrozen_later,
    update,
)
from transformers import AutoModelForCausalLM

import burnish
from burnish import InputError

# tests/switching/check_steering.py compares all of them.
SOME = ["hook in a callback", "frozen and unfrozen", "unfrozen for the first time", "gradient edited once clipped"]
SOME += ["gradient read after the step", "own optimizer", "longer schedule"]


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    return Builder(tmp_path_factory.mktemp("steered"))


@pytest.mark.parametrize("name", SOME)
def test_the_update_is_trls(build, name):
    check_steering(build, name)


def test_a_forward_hook_on_the_head_changes_the_loss_as_in_a_plain_pass(build):
    """TRL multiplies by the head's weight itself, and so ignores such a hook."""
    trainer, ids = build(), torch.arange(2, 12)[None]
    plain = trainer.model(ids, labels=ids).loss.item()
    bias_logits(trainer.model)
    loss = trainer.evaluate([{"input_ids": ids[0].tolist()}])["eval_loss"]
    assert pytest.approx(plain, rel=1e-2) != loss == pytest.approx(trainer.model(ids, labels=ids).loss.item(), rel=1e-5)


def test_a_nonlinear_hook_gives_one_update_however_the_step_is_split(build):
    split = after(clamp, micro_batch_tokens=8, per_device_train_batch_size=1, gradient_accumulation_steps=3)
    assert distance(*(update(make(build, burnish)) for make in (split, after(clamp)))) < 1e-5


@pytest.mark.parametrize("event", ["on_train_begin", "on_step_begin"])
@pytest.mark.parametrize("frozen", [False, True])
def test_an_edit_applies_at_once_in_bf16(build, event, frozen):
    def prepare(model):
        model.lm_head.requires_grad_(not frozen)

    def both(model):
        prepare(model), shrink(model)

    early = build(given={"model": edited(build.model, both)}, bf16=True)
    late = build(given={"model": edited(build.model, prepare), "callbacks": [on(event, shrink, 0)]}, bf16=True)
    early.train(), late.train()
    assert_same(late, early)


def test_a_base_layer_that_was_unfrozen_for_a_while_is_saved_with_the_adapter(build):
    def add_head(model, optimizer):
        optimizer.param_groups[0]["params"].append(model.get_output_embeddings().weight.requires_grad_())

    callbacks = [on("on_step_begin", add_head, 1), on("on_step_end", lambda model, _: model.requires_grad_(False), 3)]
    trainer = build(given={"peft_config": LoraConfig(r=2), "callbacks": callbacks}, bf16=True)
    first = (head := trainer.model.get_output_embeddings().weight).float()
    trainer.train()
    trainer.save_model()
    loaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(build.model), trainer.args.output_dir)
    assert head.dtype == torch.float32 and not torch.equal(head, first)
    assert torch.equal(loaded.get_output_embeddings().weight, head)


def test_the_reference_keeps_a_layer_as_it_was_before_it_was_unfrozen(build, tmp_path):
    model, pairs = edited(build.model, freeze), [{"prompt": "1 + 1 =", "chosen": " 2", "rejected": " 3"}]
    trainer = burnish.DPOTrainer(model, args=burnish.DPOConfig(str(tmp_path), **OPTIONS), train_dataset=pairs)
    first = flat_weights(model)
    unfreeze(model)
    assert (update(trainer) != 0).float().mean() > 0.9
    assert torch.equal(flat_weights(trainer.ref_model), first)


def test_a_run_that_unfroze_a_layer_resumes_and_goes_back_to_before(build):
    unbroken, resumed = (unfrozen_later(build, burnish, save_strategy="steps", save_steps=1) for _ in range(2))
    unbroken.train()
    resumed.add_callback(on("on_train_begin", unfreeze))
    resumed.train(resume_from_checkpoint=f"{unbroken.args.output_dir}/checkpoint-2")
    assert_same(resumed, unbroken)
    unbroken.learner.load(first := f"{unbroken.args.output_dir}/checkpoint-1", optimizer=False)
    assert torch.equal(flat_weights(unbroken.model), flat_weights(AutoModelForCausalLM.from_pretrained(first)))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda model, _: model.requires_grad_(False), "Every parameter of the model is frozen"),
        (lambda model, _: model.resize_token_embeddings(200), "added, resized or removed"),
    ],
)
def test_an_edit_that_cannot_be_followed_is_refused(build, edit, message):
    with pytest.raises(InputError, match=message):
        build(given={"callbacks": [on("on_step_end", edit, 1)]}).train()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (double_output, 'set layout="rows"'),
        (lambda model, _: model.register_forward_hook(lambda *_: None), "neither sees nor changes its logits"),
        (unfreeze, "not in the optimizer"),
    ],
)
def test_an_edit_without_its_usual_effect_gets_a_warning(build, caplog, edit, message):
    trainer = build(given={"model": edited(build.model, freeze)}, max_steps=1)
    trainer.train()
    assert message not in caplog.text
    trainer.add_callback(on("on_step_begin", edit))
    trainer.train()
    assert caplog.text.count(message) == 1


def test_both_made_by_one_override_are_used(build):
    def create_optimizer_and_scheduler(self, num_training_steps):
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.2)
        self.lr_scheduler = transformers.get_cosine_schedule_with_warmup(self.optimizer, 0, num_training_steps)

    theirs = update(build(trl, {"create_optimizer": lambda self: create_optimizer_and_scheduler(self, 3)}))
    ours = update(build(members={"create_optimizer_and_scheduler": create_optimizer_and_scheduler}))
    assert distance(ours, theirs) < 1e-4 < 1e-2 < distance(ours, build.unsteered)


def test_an_override_of_log_gets_every_entry_as_in_trl(build):
    def run(library):
        def log(self, logs, start_time=None):
            logs["doubled"] = 2 * next(value for name, value in logs.items() if name.endswith("loss"))
            library.SFTTrainer.log(self, logs, start_time)

        trainer = build(library, {"log": log}, {"eval_dataset": Dataset.from_list(ROWS)}, max_steps=2)
        trainer.train()
        assert "doubled" in trainer.evaluate()
        trainer.log({"my_loss": 1.5})
        return [entry[name] for entry in trainer.state.log_history for name in ("step", "epoch", "doubled")]

    assert run(burnish) == pytest.approx(run(trl), rel=1e-4)


def save_halved(self, output_dir=None, _internal_call=False):
    """As programs do that save an average of the weights, and a file of their own."""
    Path(output_dir := output_dir or self.args.output_dir, "own.json").write_text(json.dumps(_internal_call))
    self.model.lm_head.weight.data /= 2
    burnish.SFTTrainer.save_model(self, output_dir)
    self.model.lm_head.weight.data *= 2


@pytest.mark.parametrize("save_model", [save_halved, lambda self, output_dir: Path(output_dir, "own.json").touch()])
def test_an_override_of_save_model_writes_checkpoints_that_resume_exactly(build, save_model):
    options = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 2, "optim": "adamw_torch"}
    unbroken, resumed = (build(members={"save_model": save_model}, **options) for _ in range(2))
    unbroken.train()
    saved = Path(unbroken.args.output_dir)
    assert {path.parent.name for path in saved.rglob("own.json")} == {"checkpoint-2", "checkpoint-3"}
    resumed.train(resume_from_checkpoint=saved / "checkpoint-2")
    assert_same(resumed, unbroken)
    if save_model is save_halved:
        assert (saved / "checkpoint-3/own.json").read_text() == "true"
        loaded = AutoModelForCausalLM.from_pretrained(saved / "checkpoint-3")
        assert torch.equal(loaded.lm_head.weight, unbroken.model.lm_head.weight / 2)


def test_an_override_of_save_model_that_fails_leaves_no_checkpoint(build):
    def save_model(self, output_dir, **_):
        burnish.SFTTrainer.save_model(self, output_dir)
        raise OSError("full")

    trainer = build(members={"save_model": save_model}, save_strategy="steps", save_steps=1)
    with pytest.raises(OSError, match="full"):
        trainer.train()
    assert not list(Path(trainer.args.output_dir).rglob("checkpoint-*"))


def test_an_override_of_save_model_writes_what_is_pushed(build, monkeypatch):
    with standing_in(monkeypatch) as hub:
        build(members={"save_model": save_halved}, hub_model_id="me/out").push_to_hub()
    assert {"own.json", "model.safetensors", "README.md"} <= hub.files["me/out", "main"].keys()


def test_a_deleted_trainer_frees_its_model_without_the_collector(build):
    trainer = build()
    held = weakref.ref(trainer)
    gc.disable()
    try:
        del trainer
        assert held() is None
    finally:
        gc.enable()
