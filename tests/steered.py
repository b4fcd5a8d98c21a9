"""Ways in which a program steers an SFT trainer, and their comparison with TRL."""

import tempfile
from functools import cached_property

import torch
import trl
from datasets import Dataset
from plain import distance, flat_weights
from tiny import save_lettered
from transformers import AutoModelForCausalLM, TrainerCallback

import burnish

ROWS = [{"prompt": f"{n} + {n} =", "completion": f" {2 * n}, of course"[: 4 + n]} for n in range(6)]
OPTIONS = {"use_cpu": True, "bf16": False, "disable_tqdm": True, "save_strategy": "no", "logging_steps": 1}
OPTIONS |= {"optim": "sgd", "learning_rate": 0.1, "weight_decay": 0.1, "per_device_train_batch_size": 3, "max_steps": 3}


class Builder:
    """Builds SFT trainers of either library on one tiny model, each with a folder of its own."""

    def __init__(self, root):
        self._root, self.model = root, save_lettered(root / "model", num_hidden_layers=1)

    def __call__(self, library=burnish, members=None, given=None, **options):
        """`members` are those of a subclass, and `given` the constructor's arguments."""
        config = library.SFTConfig(tempfile.mkdtemp(dir=self._root), **OPTIONS | options)
        given = {"model": self.model, "train_dataset": Dataset.from_list(ROWS)} | (given or {})
        return type("Mine", (library.SFTTrainer,), members or {})(args=config, **given)

    @cached_property
    def unsteered(self):
        return update(self())


def update(trainer):
    before = flat_weights(trainer.model)
    trainer.train()
    return flat_weights(trainer.model) - before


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


class Unclip(TrainerCallback):
    def on_step_end(self, args, *_, **__):
        args.max_grad_norm = 0.0


def edited(folder, edit):
    edit(model := AutoModelForCausalLM.from_pretrained(folder))
    return model


def before(edit):
    return lambda build, library: build(library, given={"model": edited(build.model, edit)})


def after(edit, **options):
    def make(build, library):
        edit((trainer := build(library, **options)).model)
        return trainer

    return make


def during(*callbacks):
    return lambda build, library: build(library, given={"callbacks": list(callbacks)})


def removed_hook(build, library):
    handle = mask_rows((trainer := build(library)).model)
    trainer.add_callback(on("on_step_end", lambda *_: handle.remove(), 1))
    return trainer


def unfrozen_later(build, library, **options):
    """The optimizer holds the layer from the start, and the trainer has only ever seen it frozen."""
    model = edited(build.model, freeze)
    given = {"model": model, "callbacks": [on("on_step_begin", unfreeze, 1)]}
    return build(library, given=given | {"optimizers": (torch.optim.SGD(model.parameters(), 0.1), None)}, **options)


def overriding(make):
    return lambda build, library: build(library, make(library.SFTTrainer))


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
    "clipping changed": during(Unclip),
    "weights edited": during(on("on_step_end", shrink)),
    "own optimizer": overriding(own_optimizer),
    "amended optimizer": overriding(amended_optimizer),
    "own recipe": overriding(own_recipe),
    "longer schedule": overriding(longer_schedule),
    "no decay": overriding(lambda _: {"get_decay_parameter_names": lambda self, model: []}),
}


def check_steering(build, name):
    ours, theirs = (update(STEERED[name](build, library)) for library in (burnish, trl))
    assert distance(ours, theirs) < 1e-4 < 1e-2 < distance(build.unsteered, theirs)


TEXTS = [{"text": row["prompt"] + row["completion"], "note": n} for n, row in enumerate(ROWS)]
PACKED = {"packing": True, "max_length": 32, "per_device_train_batch_size": 1, "padding_free": False}
SHAPES = {
    "completions": (ROWS, {}, {}),
    "cut texts": (TEXTS, {"max_length": 14}, {}),
    "named field": ([{"words": row["text"]} for row in TEXTS], {"dataset_text_field": "words"}, {}),
    "formatted": ([{"n": n} for n in range(6)], {}, {"formatting_func": lambda row: f"{row['n']} + 1 = one more"}),
    "wrapped": (TEXTS, PACKED | {"packing_strategy": "wrapped"}, {}),
    "packed": (TEXTS, PACKED, {}),
}


def keep_every_other(batch):
    return {"labels": [[label if at % 2 else -100 for at, label in enumerate(row)] for row in batch["labels"]]}


def shaped(build, library, shape, **more):
    rows, options, given = SHAPES[shape]
    return build(library, given={"train_dataset": Dataset.from_list(rows)} | given | more, **options)


def check_prepared_rows(build, shape):
    """The rows show TRL's tokens, and with new labels they give its update."""

    def run(library):
        trainer = shaped(build, library, shape)
        shown = {name: list(trainer.train_dataset[name]) for name in ("input_ids", "labels")}
        trainer.train_dataset = trainer.train_dataset.map(keep_every_other, batched=True)
        return shown, trainer.train_dataset.column_names, update(trainer)

    (shown, columns, ours), (expected, trl_columns, theirs) = run(burnish), run(trl)
    assert shown == expected and set(trl_columns) - set(columns) <= {"text"}
    assert distance(ours, theirs) < 1e-4 < 1e-2 < distance(update(shaped(build, burnish, shape)), theirs)
