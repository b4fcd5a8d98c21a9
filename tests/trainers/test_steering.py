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
from tiny import save_lettered
from transformers import AutoModelForCausalLM, TrainerCallback

import burnish
from burnish import InputError

ROWS = [{"prompt": f"{n} + {n} =", "completion": f" {2 * n}, of course"[: 4 + n]} for n in range(6)]
OPTIONS = {"use_cpu": True, "bf16": False, "disable_tqdm": True, "save_strategy": "no", "logging_steps": 1}
OPTIONS |= {"optim": "sgd", "learning_rate": 0.1, "weight_decay": 0.1, "per_device_train_batch_size": 3, "max_steps": 3}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_lettered(tmp_path_factory.mktemp("model"), num_hidden_layers=1)


@pytest.fixture(scope="module")
def build(folder, tmp_path_factory):
    """`members` are those of a subclass, and `given` the constructor's arguments."""

    def build(library=burnish, members=None, given=None, **options):
        config = library.SFTConfig(str(tmp_path_factory.mktemp("out")), **OPTIONS | options)
        given = {"model": folder, "train_dataset": Dataset.from_list(ROWS)} | (given or {})
        return type("Mine", (library.SFTTrainer,), members or {})(args=config, **given)

    return build


def update(trainer):
    before = flat_weights(trainer.model)
    trainer.train()
    return flat_weights(trainer.model) - before


@pytest.fixture(scope="module")
def unsteered(build):
    return update(build())


def on(event, act, step=None):
    """A callback that calls `act(model, optimizer)` at this event, of one step or of all."""

    def call(self, args, state, control, model, optimizer, **_):
        if step in (None, state.global_step):
            act(model, optimizer)

    return type("Own", (TrainerCallback,), {event: call})()


def mask_rows(model, _=None):
    return model.lm_head.weight.register_hook(lambda grad: grad * (torch.arange(len(grad)) % 2)[:, None])


def clamp(model, _=None):
    for parameter in model.parameters():
        parameter.register_hook(lambda grad: grad.clamp(-0.01, 0.01))


def flip_when_accumulated(model, _=None):
    def flip(parameter):
        parameter.grad.neg_()

    model.lm_head.weight.register_post_accumulate_grad_hook(flip)


def freeze(model, _=None):
    model.model.layers.requires_grad_(False)


def unfreeze(model, _=None):
    model.requires_grad_(True)


def shrink(model, _=None):
    model.lm_head.weight.data.mul_(0.5)


def drop_gradient(model, _=None):
    model.lm_head.weight.grad.zero_()


def step_again(model, _=None):
    model.lm_head.weight.data -= model.lm_head.weight.grad


def double_output(model, _=None):
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: 2 * output)


def bias_logits(model, _=None):
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits + torch.arange(logits.shape[-1]) % 3)


def edited(folder, edit):
    edit(model := AutoModelForCausalLM.from_pretrained(folder))
    return model


def before(edit):
    return lambda build, library, folder: build(library, given={"model": edited(folder, edit)})


def after(edit, **options):
    def make(build, library, _):
        edit((trainer := build(library, **options)).model)
        return trainer

    return make


def during(*callbacks):
    return lambda build, library, _: build(library, given={"callbacks": list(callbacks)})


def removed_hook(build, library, _):
    handle = mask_rows((trainer := build(library)).model)
    trainer.add_callback(on("on_step_end", lambda *_: handle.remove(), 1))
    return trainer


def unfrozen_later(build, library, folder, **options):
    """The optimizer holds the layer from the start, and the trainer has only ever seen it frozen."""
    model = edited(folder, freeze)
    given = {"model": model, "callbacks": [on("on_step_begin", unfreeze, 1)]}
    return build(library, given=given | {"optimizers": (torch.optim.SGD(model.parameters(), 0.1), None)}, **options)


def overriding(make):
    return lambda build, library, _: build(library, make(library.SFTTrainer))


def own_optimizer(_):
    def create_optimizer(self):
        if self.optimizer is None:
            groups = [{"params": self.model.model.parameters()}, {"params": self.model.lm_head.parameters(), "lr": 0.5}]
            self.optimizer = torch.optim.SGD(groups, self.args.learning_rate)
        return self.optimizer

    return {"create_optimizer": create_optimizer}


def amended_optimizer(base):
    def create_optimizer(self):
        base.create_optimizer(self).param_groups[0]["momentum"] = 0.9
        return self.optimizer

    return {"create_optimizer": create_optimizer}


def longer_schedule(base):
    return {"create_scheduler": lambda self, num_training_steps: base.create_scheduler(self, 10 * num_training_steps)}


def own_recipe(_):
    return {"get_optimizer_cls_and_kwargs": staticmethod(lambda args, model=None: (torch.optim.SGD, {"lr": 0.3}))}


STEERED = {
    "hook before": before(mask_rows),
    "hook after": after(mask_rows),
    "hook in a callback": during(on("on_step_begin", mask_rows, 1)),
    "hook removed": removed_hook,
    "nonlinear hook": after(clamp),
    "hook after accumulation": after(flip_when_accumulated),
    "forward hook": after(double_output),
    "frozen after": after(freeze),
    "frozen and unfrozen": during(on("on_train_begin", freeze), on("on_step_end", unfreeze, 2)),
    "unfrozen for the first time": unfrozen_later,
    "gradient edited once clipped": during(on("on_pre_optimizer_step", drop_gradient)),
    "gradient read after the step": during(on("on_optimizer_step", step_again)),
    "weights edited": during(on("on_step_end", shrink)),
    "own optimizer": overriding(own_optimizer),
    "amended optimizer": overriding(amended_optimizer),
    "own recipe": overriding(own_recipe),
    "longer schedule": overriding(longer_schedule),
    "no decay": overriding(lambda _: {"get_decay_parameter_names": lambda self, model: []}),
}


@pytest.mark.parametrize("make", STEERED.values(), ids=STEERED)
def test_the_update_is_trls(build, folder, unsteered, make):
    ours, theirs = (update(make(build, library, folder)) for library in (burnish, trl))
    assert distance(ours, theirs) < 1e-4
    assert distance(unsteered, theirs) > 1e-2


def test_a_forward_hook_on_the_head_changes_the_loss_as_in_a_plain_pass(build):
    """TRL multiplies by the head's weight itself, and so ignores such a hook."""
    trainer, ids = build(), torch.arange(2, 12)[None]
    plain = trainer.model(ids, labels=ids).loss.item()
    bias_logits(trainer.model)
    loss = trainer.evaluate([{"input_ids": ids[0].tolist()}])["eval_loss"]
    assert pytest.approx(plain, rel=1e-2) != loss == pytest.approx(trainer.model(ids, labels=ids).loss.item(), rel=1e-5)


def test_a_nonlinear_hook_gives_one_update_however_the_step_is_split(build, folder):
    split = after(clamp, micro_batch_tokens=8, per_device_train_batch_size=1, gradient_accumulation_steps=3)
    assert distance(*(update(make(build, burnish, folder)) for make in (split, after(clamp)))) < 1e-5


@pytest.mark.parametrize("event", ["on_train_begin", "on_step_begin"])
@pytest.mark.parametrize("frozen", [False, True])
def test_an_edit_applies_at_once_in_bf16(build, folder, event, frozen):
    def prepare(model):
        model.lm_head.requires_grad_(not frozen)

    def both(model):
        prepare(model), shrink(model)

    early = build(given={"model": edited(folder, both)}, bf16=True)
    late = build(given={"model": edited(folder, prepare), "callbacks": [on(event, shrink, 0)]}, bf16=True)
    early.train(), late.train()
    assert_same(late, early)


def test_a_base_layer_that_was_unfrozen_for_a_while_is_saved_with_the_adapter(build, folder):
    def add_head(model, optimizer):
        optimizer.param_groups[0]["params"].append(model.get_output_embeddings().weight.requires_grad_())

    callbacks = [on("on_step_begin", add_head, 1), on("on_step_end", lambda model, _: model.requires_grad_(False), 3)]
    trainer = build(given={"peft_config": LoraConfig(r=2), "callbacks": callbacks}, bf16=True)
    first = (head := trainer.model.get_output_embeddings().weight).float()
    trainer.train()
    trainer.save_model()
    loaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folder), trainer.args.output_dir)
    assert head.dtype == torch.float32 and not torch.equal(head, first)
    assert torch.equal(loaded.get_output_embeddings().weight, head)


def test_the_reference_keeps_a_layer_as_it_was_before_it_was_unfrozen(folder, tmp_path):
    model, pairs = edited(folder, freeze), [{"prompt": "1 + 1 =", "chosen": " 2", "rejected": " 3"}]
    trainer = burnish.DPOTrainer(model, args=burnish.DPOConfig(str(tmp_path), **OPTIONS), train_dataset=pairs)
    first = flat_weights(model)
    unfreeze(model)
    assert (update(trainer) != 0).float().mean() > 0.9
    assert torch.equal(flat_weights(trainer.ref_model), first)


def test_a_run_that_unfroze_a_layer_resumes_and_goes_back_to_before(build, folder):
    unbroken, resumed = (unfrozen_later(build, burnish, folder, save_strategy="steps", save_steps=1) for _ in range(2))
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
def test_an_edit_without_its_usual_effect_gets_a_warning(build, folder, caplog, edit, message):
    trainer = build(given={"model": edited(folder, freeze)}, max_steps=1)
    trainer.train()
    assert message not in caplog.text
    trainer.add_callback(on("on_step_begin", edit))
    trainer.train()
    assert caplog.text.count(message) == 1


def test_both_made_by_one_override_are_used(build, unsteered):
    def create_optimizer_and_scheduler(self, num_training_steps):
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.2)
        self.lr_scheduler = transformers.get_cosine_schedule_with_warmup(self.optimizer, 0, num_training_steps)

    theirs = update(build(trl, {"create_optimizer": lambda self: create_optimizer_and_scheduler(self, 3)}))
    ours = update(build(members={"create_optimizer_and_scheduler": create_optimizer_and_scheduler}))
    assert distance(ours, theirs) < 1e-4 < 1e-2 < distance(ours, unsteered)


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
