"""An assignment to a built trainer takes effect, or is refused by name. None that TRL would act on is ignored."""

import ast
import gc
import inspect
import weakref
from importlib import import_module

import pytest
import torch
import transformers
from algorithms.test_every_method import ANSWERED, ASKED, coarse_reward
from peft import LoraConfig
from resuming import OPTIONS, Runs, assert_same, weights
from trl_surface import CURRENT

from burnish import GRPOConfig, GRPOTrainer, InputError

# What TRL's trainers keep for their own use, and no program has a reason to set.
INTERNAL = """async_loop compute_dtype decoder_start_token_id image_token is_distributed_loading_by_transformers
    is_fsdp_xla_enabled is_fsdp_xla_v1_enabled is_fsdp_xla_v2_enabled is_model_parallel is_vision_model llm
    model_kwarg_keys model_version pad_token_id place_model_on_device stats structured_outputs_regex teacher_client
    use_dpo_data_collator vision_end_token_id vllm_client"""
# Programs set these to get an evaluation loss, which burnish always gives.
NEEDLESS = "can_return_loss label_names"
HONOURED = """args compute_metrics control eval_dataset lr_scheduler optimizer optimizer_cls_and_kwargs
    preprocess_logits_for_metrics train_dataset"""
CASES = {method: method.lower() for method in CURRENT} | {"OnlineDPO": "online_dpo", "AsyncGRPO": "async_grpo"}
QUICK = {"max_steps": 2, "save_strategy": "no"}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("assignments"))


@pytest.mark.parametrize(("case", "rows"), [("sft", ANSWERED[6:]), ("grpo", ASKED[6:9])])
def test_train_dataset_takes_effect(runs, case, rows):
    assigned, given, unchanged = runs(case, QUICK), runs(case, QUICK, train_dataset=rows), runs(case, QUICK)
    assigned.train_dataset = rows
    for trainer in (assigned, given, unchanged):
        trainer.train()
    assert [row["prompt"] for row in assigned.train_dataset] == [row["prompt"] for row in rows]
    assert_same(assigned, given)
    assert not torch.equal(weights(assigned), weights(unchanged))


def test_a_trainer_that_only_evaluated_trains_once_it_is_given_rows(runs):
    trainer, given = runs("sft", QUICK, train_dataset=None, eval_dataset=ANSWERED), runs("sft", QUICK)
    trainer.train_dataset = given.train_dataset
    trainer.train(), given.train()
    assert_same(trainer, given)


@pytest.mark.parametrize("case", ["grpo", "rloo", "online_dpo", "sdpo", "ppo"])
def test_reward_funcs_take_effect(runs, case):
    assigned, given, unchanged = runs(case, QUICK), runs(case, QUICK, reward_funcs=coarse_reward), runs(case, QUICK)
    assigned.reward_funcs = [coarse_reward]
    for trainer in (assigned, given, unchanged):
        trainer.train()
    assert assigned.reward_funcs == (coarse_reward,)
    assert_same(assigned, given)
    assert not torch.equal(weights(assigned), weights(unchanged))


def test_a_faulty_value_is_refused_at_once_and_changes_nothing(runs):
    trainer, untouched = runs("grpo", QUICK), runs("grpo", QUICK)
    with pytest.raises(InputError, match="requires 'solution'"):
        trainer.reward_funcs = lambda completions, solution: [0.0] * len(completions)
    with pytest.raises(InputError, match="prompt"):
        trainer.train_dataset = [{"colour": "red"}]
    trainer.train(), untouched.train()
    assert_same(trainer, untouched)


def test_rows_with_a_stop_that_the_adapter_was_not_made_for_are_refused(runs):
    options = QUICK | {"eos_token": "z"}
    trainer = runs("sft", options, train_dataset=[{"text": "abc"}], peft_config=LoraConfig(r=2))
    with pytest.raises(InputError, match="another stop token"):
        trainer.train_dataset = ANSWERED


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("training_step", "burnish.Method"),
        ("data_collator", "Only SFTTrainer"),
        ("compute_loss", "Only SFTTrainer.*burnish.Method"),
        ("compute_loss_func", "Only SFTTrainer.*burnish.Method"),
        ("reward_funcs", "DPO learns from no reward"),
        ("ref_model", "new trainer"),
        ("model", "a model of transformers"),
    ],
)
def test_a_refusal_has_the_name_and_the_remedy(runs, name, remedy):
    with pytest.raises(InputError, match=f"{name} cannot be assigned.*{remedy}"):
        setattr(runs("dpo"), name, print)


def test_what_a_run_has_read_cannot_change_under_it(runs):
    class Swap(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            trainer.reward_funcs = coarse_reward

    trainer = runs("grpo", QUICK, callbacks=[Swap])
    with pytest.raises(InputError, match="between two calls of train"):
        trainer.train()
    trainer.reward_funcs = coarse_reward


def test_a_program_keeps_names_that_its_trainer_does_not_read_in_trl(runs):
    trainer = runs("sft")
    trainer.ref_model = trainer.beta = trainer.generation_config = trainer.notes = "mine"
    assert trainer.ref_model == "mine"


def test_asking_for_an_evaluation_loss_as_peft_programs_do_is_allowed(runs):
    trainer = runs("sft", eval_dataset=ANSWERED)
    trainer.can_return_loss, trainer.label_names = True, ["labels"]
    assert trainer.evaluate()["eval_loss"] > 0


def test_a_subclass_may_set_attributes_before_the_constructor_replaces_them(runs, tmp_path):
    class Own(GRPOTrainer):
        def __init__(self, args):
            self.args = self.train_dataset = self.eval_dataset = self.reward_funcs = self.optimizer = None
            super().__init__(runs.model, coarse_reward, args, ASKED)

    trainer = Own(args := GRPOConfig(str(tmp_path), num_generations=4, **OPTIONS))
    assert (trainer.args, trainer.train_dataset, trainer.reward_funcs) == (args, ASKED, (coarse_reward,))


def test_an_option_that_only_the_constructor_reads_warns_when_it_is_changed(runs, caplog):
    trainer = runs("sft", QUICK)
    trainer.args.micro_batch_tokens, trainer.args.learning_rate = 64, 1e-3
    trainer.train()
    [warning] = [message for message in caplog.messages if "after the trainer was built" in message]
    assert warning.startswith("micro_batch_tokens")


def test_a_model_that_was_copied_for_the_critic_is_not_kept(runs):
    model = transformers.AutoModelForCausalLM.from_pretrained(runs.model)
    trainer, given = runs("ppo", value_model=model), weakref.ref(model)
    del model
    gc.collect()
    assert given() is None and trainer.value_model is not None


def read_after_construction(trainer_class):
    """The public attributes that its constructor sets and its other methods read."""
    [definition] = ast.parse(inspect.getsource(trainer_class)).body
    stored, read = set(), set()
    for method in definition.body:
        found, context = (stored, ast.Store) if getattr(method, "name", "") == "__init__" else (read, ast.Load)
        for node in ast.walk(method):
            match node:
                case ast.Attribute(value=ast.Name("self"), attr=name) if isinstance(node.ctx, context):
                    found.add(name)
    return {name for name in stored & read if not name.startswith("_")}


@pytest.mark.parametrize("method", CURRENT)
def test_every_attribute_that_trl_reads_is_honoured_or_refused(runs, method):
    theirs = getattr(import_module("trl" + CURRENT[method]), f"{method}Trainer")
    names = read_after_construction(theirs) | read_after_construction(transformers.Trainer)
    trainer, ignored = runs(CASES[method]), []
    if method == "SFT":  # tested in test_collators.py and test_own_loss.py
        names -= {"data_collator", "compute_loss", "compute_loss_func", "loss_is_scaled_for_ga"}
        names -= {"model_accepts_loss_kwargs"}
    for name in sorted(names - {*INTERNAL.split(), *NEEDLESS.split(), *HONOURED.split(), "reward_funcs"}):
        try:
            setattr(trainer, name, object())
            ignored.append(name)
        except InputError as error:
            assert name in str(error)
    assert not ignored
