"""Resuming under other options, data or models: each change is named and applies, or is refused."""

import pytest
import torch
from algorithms.test_every_method import ANSWERED, ASKED
from datasets import Dataset
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from resuming import Runs, assert_same, check_resumes, checkpoint, weights
from tiny import letter_tokenizer, save_lettered
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, TrainerCallback
from transformers.trainer_callback import ExportableState

from burnish import InputError
from burnish.cli import main

EVERY_STEP = {"logging_steps": 1}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("runs"))


@pytest.fixture(scope="module")
def saved(runs):
    (trainer := runs("sft", EVERY_STEP)).train()
    return trainer


def rates(trainer):
    return [entry["learning_rate"] for entry in trainer.state.log_history if "learning_rate" in entry]


def said(caplog):
    return [message for message in caplog.messages if message.startswith("Changed")]


def test_how_a_run_is_watched_is_no_change(runs, saved, caplog):
    trainer = runs("sft", {"save_total_limit": 1, "run_name": "again", "hub_token": "secret"})
    trainer.train(checkpoint(saved, 3))
    assert not said(caplog)
    assert "Resuming from" in caplog.text
    assert torch.equal(weights(trainer), weights(saved))


def test_changed_options_are_named_at_once_and_apply(runs, saved, caplog):
    loading = {"token": "hf_secret", "attn_implementation": "eager"}
    changed = {"learning_rate": 0.02, "max_steps": 5, "adam_beta1": 0.5, "model_init_kwargs": loading}
    (trainer := runs("sft", EVERY_STEP | changed, train_dataset=ANSWERED)).train(checkpoint(saved, 2))
    [message] = said(caplog)
    for phrase in ("learning_rate was 0.01 and is 0.02", "max_steps was 4 and is 5", "had 10 rows and has 12", "eager"):
        assert phrase in message
    assert "hf_secret" not in caplog.text
    assert not any(b"hf_secret" in path.read_bytes() for path in checkpoint(trainer, 5).iterdir())
    assert rates(trainer) == pytest.approx([0.01, 0.0075, 0.012, 0.008, 0.004])
    assert trainer.optimizer.param_groups[0]["betas"][0] == 0.5
    assert {int(state["step"]) for state in trainer.optimizer.state.values()} == {5}


def test_an_adapter_in_fp16_resumes_exactly_and_also_in_fp32(runs, caplog):
    def build(fp16=True):
        return runs("sft", {"fp16": fp16}, peft_config=LoraConfig(init_lora_weights=False))

    (unbroken := build()).learner.policy.weights.loss_scale.value = 0.25  # at which other digits are lost
    unbroken.train()
    check_resumes(build, [2], unbroken)
    assert not said(caplog)
    build(fp16=False).train(checkpoint(unbroken, 2))
    assert "precision was 'fp16' and is 'fp32'" in said(caplog)[0]


def test_a_new_rate_applies_in_the_trainer_that_saved(runs):
    (trainer := runs("sft", EVERY_STEP | {"lr_scheduler_type": "constant", "max_steps": 2})).train()
    trainer.args.learning_rate, trainer.args.max_steps = 0.5, 3
    trainer.train(resume_from_checkpoint=True)
    assert rates(trainer) == [0.01, 0.01, 0.5]


def test_a_new_rate_of_the_users_optimizer_is_named_and_applies(runs, caplog):
    def build(rate):
        model = AutoModelForCausalLM.from_pretrained(runs.model)
        optimizer = torch.optim.SGD(model.parameters(), rate)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return runs("sft", EVERY_STEP | {"max_steps": 3}, model=model, optimizers=(optimizer, scheduler))

    (first := build(0.08)).train()
    (second := build(0.8)).train(checkpoint(first, 2))
    assert rates(second) == pytest.approx([0.08, 0.04, 0.2])
    assert "optimizer.lr was 0.08 and is 0.8" in said(caplog)[0]


def test_other_tokens_another_template_and_other_columns_are_named(runs, saved, caplog):
    runs("sft", train_dataset=ANSWERED[1:11]).train(checkpoint(saved, 3))
    tokenizer = letter_tokenizer()
    tokenizer.chat_template = "!" + tokenizer.chat_template
    runs("sft", processing_class=tokenizer).train(checkpoint(saved, 3))
    (first := runs("grpo", {"max_steps": 1}, train_dataset=[ASKED[0] | {"answer": 1}])).train()
    runs("grpo", {"max_steps": 1}, train_dataset=[ASKED[0] | {"answer": 2}]).train(checkpoint(first, 1))
    rows, template, columns = said(caplog)
    assert "other tokens" in rows
    assert "chat template" in template
    assert "other columns" in columns


def test_a_stream_that_is_read_further_is_the_same_data(runs, caplog):
    def build(steps):
        options = {"max_steps": steps, "lr_scheduler_type": "constant"}
        return runs("sft", options, train_dataset=Dataset.from_list(ANSWERED).to_iterable_dataset())

    (short := build(2)).train()
    (long := build(3)).train()
    (resumed := build(3)).train(checkpoint(short, 2))
    assert torch.equal(weights(resumed), weights(long))
    assert "data" not in said(caplog)[0]


def test_another_teacher_is_named(runs, caplog):
    (first := runs("distillation", {"max_steps": 1})).train()
    runs("distillation", {"max_steps": 1}, teacher_model=runs.model).train(checkpoint(first, 1))
    assert "the teacher weights" in said(caplog)[0]


@pytest.mark.parametrize(
    ("case", "options", "lora", "name"),
    [("dpo", {"precompute_ref_log_probs": True}, False, "initial"), ("sft", {}, True, "frozen")],
)
def test_other_weights_than_a_checkpoint_relies_on_are_refused(runs, tmp_path, case, options, lora, name):
    def build(**more):
        return runs(case, options | {"max_steps": 1}, peft_config=LoraConfig(r=2) if lora else None, **more)

    (first := build()).train()
    other = build(model=save_lettered(tmp_path / "other", num_hidden_layers=1, seed=5))
    with pytest.raises(InputError, match=f"the {name} weights are not those .* began with \\({runs.model}\\)"):
        other.train(checkpoint(first, 1))


def test_another_batch_arithmetic_samples_in_the_middle_of_a_batch(runs):
    (first := runs("grpo", {"max_steps": 1})).train()
    (second := runs("grpo", EVERY_STEP | {"max_steps": 2, "num_iterations": 2})).train(checkpoint(first, 1))
    assert second.state.log_history[0]["grad_norm"] > 0


def test_a_controller_starts_again_from_a_new_starting_value(runs):
    options = EVERY_STEP | {"use_kl_in_reward": True, "kl_ctrl_type": "adaptive", "kl_horizon": 10}
    (first := runs("grpo", options | {"max_steps": 1})).train()
    (second := runs("grpo", options | {"max_steps": 2, "beta": 0.7})).train(checkpoint(first, 1))
    assert second.state.log_history[1]["kl_coef"] == 0.7


@pytest.mark.parametrize(
    ("case", "options", "arguments", "reason"),
    [
        ("dpo", {}, {}, "trained with SFT, not DPO"),
        ("sft", {"optim": "sgd"}, {}, "optim='adamw_torch_fused', not 'sgd'"),
        ("sft", {}, {"optimizer_cls_and_kwargs": (torch.optim.SGD, {"lr": 1})}, "is AdamW, not SGD"),
        ("sft", {}, {"peft_config": LoraConfig(r=4)}, "embed_tokens.weight was .103, 32. and is not trained"),
    ],
)
def test_what_cannot_go_on_is_refused_before_anything_is_touched(runs, saved, case, options, arguments, reason):
    trainer = runs(case, options | {"output_dir": saved.args.output_dir}, **arguments)
    before = weights(trainer)
    with pytest.raises(InputError, match=f"Cannot resume .*{reason}.* give its folder as the model"):
        trainer.train(checkpoint(saved, 2))
    assert torch.equal(weights(trainer), before)
    assert checkpoint(saved, 4).is_dir()


def test_a_checkpoint_without_optimizer_state_is_refused(runs):
    (trainer := runs("sft", {"save_only_model": True, "max_steps": 1})).train()
    assert (checkpoint(trainer, 1) / "trainer_state.json").exists()
    assert sum(path.stat().st_size for path in checkpoint(trainer, 1).glob("*.safetensors")) < 5 * len(weights(trainer))
    with pytest.raises(InputError, match=r"no optimizer state.* give its folder as the model"):
        trainer.train(resume_from_checkpoint=True)


def test_a_finished_run_takes_no_step(runs, saved, caplog):
    trainer = runs("sft", EVERY_STEP | {"resume_from_checkpoint": saved.args.output_dir})
    assert trainer.train().global_step == 4
    assert_same(trainer, saved)
    assert "Raise max_steps" in caplog.text
    caplog.clear()
    trainer.train(resume_from_checkpoint=False)
    assert "Resuming" not in caplog.text
    assert not torch.equal(weights(trainer), weights(saved))


@pytest.mark.parametrize("flag", [[], ["true"]])
def test_the_command_line_resumes(runs, tmp_path, caplog, flag):
    Dataset.from_list(ANSWERED).to_json(tmp_path / "rows.jsonl")
    words = ["sft", "--model_name_or_path", runs.model, "--dataset_name", str(tmp_path / "rows.jsonl"), "--use_cpu"]
    words += ["--output_dir", str(tmp_path / "out")]
    assert main([*words, "--max_steps", "1"]) == 0
    assert main([*words, "--resume_from_checkpoint", *flag, "--max_steps", "2"]) == 0
    assert "checkpoint-1, after step 1 of 2" in caplog.text


def test_what_only_pickle_could_store_is_left_out_with_a_warning(runs, caplog):
    class Odd(torch.optim.SGD):
        def step(self):
            self.state[self.param_groups[0]["params"][0]]["odd"] = object()
            super().step()

    class Chatty(TrainerCallback, ExportableState):
        def on_log(self, args, state, control, **_):
            state.log_history[-1] |= {"table": object(), "tensor": torch.ones(())}

        def state(self):
            return {"args": {}, "attributes": {"file": object()}}

    trainer = runs("sft", EVERY_STEP | {"max_steps": 1}, optimizer_cls_and_kwargs=(Odd, {"lr": 1}), callbacks=[Chatty])
    trainer.train()
    assert AutoModelForCausalLM.from_pretrained(checkpoint(trainer, 1))
    for phrase in ("cannot be resumed: the optimizer's", "state of Chatty is not JSON", "only names"):
        assert phrase in caplog.text


def test_a_gradient_that_is_not_finite_reaches_nothing(runs):
    class Poison(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            if state.global_step == 1:
                next(model.parameters()).grad[0, 0] = torch.nan

        def on_step_end(self, args, state, control, optimizer, **_):
            moments = [value.flatten() for kept in optimizer.state.values() for value in kept.values()]
            seen.append(torch.cat([weights(trainer), *moments]))

    seen = []
    options = {"max_steps": 3, "sync_ref_model": True, "ref_model_sync_steps": 1, "save_strategy": "no"}
    (trainer := runs("dpo", options, callbacks=[Poison])).train()
    assert torch.equal(seen[0], seen[1])
    assert seen[2].isfinite().all()
    assert not torch.equal(seen[1], seen[2])
    reference = trainer.learner.policy.weights.state_dict()["reference"]["tensors"]
    assert all(tensor.isfinite().all() for tensor in reference.values())


def test_an_option_that_is_only_named_like_one_for_logging_is_a_change(runs, caplog):
    (first := runs("sdpo", {"max_steps": 1})).train()
    runs("sdpo", {"max_steps": 1, "include_environment_feedback": True}).train(checkpoint(first, 1))
    [message] = said(caplog)
    assert "include_environment_feedback was False and is True" in message


def test_the_checkpoints_adapter_as_the_model_is_no_change(runs, caplog):
    options = {"num_iterations": 2, "max_steps": 2}
    (first := runs("grpo", options, peft_config=LoraConfig(target_modules="all-linear"))).train()
    (second := runs("grpo", options, model=str(checkpoint(first, 1)))).train(checkpoint(first, 1))
    assert not said(caplog)
    assert_same(second, first)


def test_what_a_script_draws_at_random_and_a_checkpoint_replaces_does_not_keep_it_from_resuming(runs):
    def classifier(seed):
        torch.manual_seed(seed)
        model = AutoModelForSequenceClassification.from_pretrained(runs.model, num_labels=1)
        return runs("reward", {"save_steps": 1}, model=model, peft_config=LoraConfig(r=2, task_type="SEQ_CLS"))

    def adapted(seed):
        torch.manual_seed(seed)
        model = get_peft_model(AutoModelForCausalLM.from_pretrained(runs.model), LoraConfig(r=2))
        return runs("dpo", {"save_steps": 1, "precompute_ref_log_probs": True}, model=model)

    for build in (classifier, adapted):
        (unbroken := build(1)).train()
        (resumed := build(2)).train(checkpoint(unbroken, 1))
        torch.testing.assert_close(*(get_peft_model_state_dict(run.model) for run in (resumed, unbroken)))
