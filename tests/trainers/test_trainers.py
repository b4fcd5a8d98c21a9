import json
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
import transformers
from tiny import INST, tiny_model

from burnish import InputError, SFTConfig, SFTTrainer
from burnish.trainers import loading

TOKENS = torch.tensor([[5, 9, 200, 31]])


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(loading, "Learner", lambda *args, **kwargs: pytest.fail("the weights were loaded"))


def logits(model):
    with torch.no_grad():
        return model.eval()(TOKENS).logits


def weights(trainer):
    return torch.cat([parameter.detach().flatten() for parameter in trainer.model.parameters()])


def test_plain_transformers_reloads_checkpoints_and_the_saved_model(sft, folder):
    trainer = sft(max_steps=3, save_strategy="steps", save_steps=1, save_total_limit=2)
    trainer.train()
    trainer.save_model()
    output = Path(trainer.args.output_dir)
    assert sorted(path.name for path in output.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-3"]
    marker = json.loads((output / "checkpoint-3" / "burnish_checkpoint.json").read_text())
    assert (marker["format_version"], marker["step"], marker["resumable"]) == (1, 3, True)
    load = transformers.AutoModelForCausalLM.from_pretrained
    assert not torch.allclose(logits(load(folder)), logits(trainer.model))
    for saved in (output, output / "checkpoint-3"):
        torch.testing.assert_close(logits(load(saved)), logits(trainer.model))
        assert transformers.AutoTokenizer.from_pretrained(saved).chat_template == trainer.processing_class.chat_template


def test_an_adapter_starts_from_the_seed_and_peft_reloads_it(sft, folder):
    def lora(seed):
        return sft({"peft_config": peft.LoraConfig(r=2, target_modules=["q_proj"])}, max_steps=2, seed=seed)

    trainer = lora(1)
    assert torch.equal(weights(trainer), weights(lora(1)))
    assert not torch.equal(weights(trainer), weights(lora(2)))
    trainer.train()
    trainer.save_model()
    reloaded = peft.AutoPeftModelForCausalLM.from_pretrained(trainer.args.output_dir)
    torch.testing.assert_close(logits(reloaded), logits(trainer.model))
    assert not torch.allclose(logits(reloaded), logits(transformers.AutoModelForCausalLM.from_pretrained(folder)))


def test_callbacks_can_be_added_removed_and_can_stop_the_run(sft):
    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_training_stop = state.global_step == 2

    trainer = sft(max_steps=4)
    trainer.add_callback(Stop)
    assert trainer.train().global_step == 2
    assert isinstance(trainer.pop_callback(Stop), Stop)
    trainer.add_callback(stop := Stop())
    trainer.remove_callback(stop)
    assert trainer.train(resume_from_checkpoint=False).global_step == 4
    rates = [entry["learning_rate"] for entry in trainer.state.log_history[:-1]]
    assert rates == pytest.approx([1e-3, 7.5e-4, 5e-4, 2.5e-4])


def test_the_users_optimizer_and_scheduler_do_the_stepping(sft, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.0)
    trainer = sft({"model": model, "optimizers": (optimizer, scheduler)}, max_steps=2, max_grad_norm=0.1)
    before = weights(trainer)
    trainer.train()
    assert (weights(trainer) - before).norm().item() == pytest.approx(0.5 * 0.1, rel=1e-3)


def test_an_optimizer_class_gets_no_decay_on_norms(sft):
    trainer = sft({"optimizer_cls_and_kwargs": (torch.optim.SGD, {"lr": 0.25})}, max_steps=1, weight_decay=0.1)
    trainer.train()
    assert isinstance(trainer.optimizer, torch.optim.SGD)
    assert trainer.state.log_history[0]["learning_rate"] == 0.25
    groups = {group["weight_decay"]: {p.ndim for p in group["params"]} for group in trainer.optimizer.param_groups}
    assert groups == {0.1: {2}, 0.0: {1}}


def test_what_cannot_train_is_refused_by_train(sft):
    trainer = sft(num_train_epochs=0)
    with pytest.raises(InputError, match="0 steps"):
        trainer.train()
    trainer.args.max_steps = 1
    with pytest.raises(InputError, match="no checkpoint to resume"):
        trainer.train(resume_from_checkpoint=True)
    trainer.optimizer = torch.optim.SGD(tiny_model().parameters())
    with pytest.raises(InputError, match="none of the model's trainable parameters"):
        trainer.train()
    trainer.args.torch_compile_backend = "eager"
    with pytest.raises(InputError, match="torch_compile_backend"):
        trainer.train()


def test_args_may_be_missing_or_plain(folder, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    rows = [{"text": "one two"}]
    trainer = SFTTrainer(folder, train_dataset=rows, eval_dataset=rows)
    assert trainer.train().global_step == 3
    assert Path(trainer.args.output_dir).name == f"{Path(folder).name}-SFT"
    assert "eval_dataset is unused" in caplog.text
    plain = SFTTrainer(folder, transformers.TrainingArguments("plain", max_steps=7), train_dataset=rows)
    assert isinstance(plain.args, SFTConfig)
    assert (plain.args.max_steps, plain.args.learning_rate) == (7, 5e-5)
    with pytest.raises(AttributeError):
        plain.processing_class = None


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ({"data_collator": "pad"}, {}, "data_collator"),
        ({"compute_loss_func": "focal"}, {}, "compute_loss_func"),
        ({"train_dataset": None}, {}, "train_dataset"),
        ({"train_dataset": [{"words": "a"}]}, {}, "words"),
        ({}, {"optim_args": "amsgrad=True"}, "ignore amsgrad"),
        ({}, {"report_to": "nowhere"}, "report_to"),
        ({}, {"output_dir": f"{__file__}/out"}, "Cannot write to output_dir"),
    ],
)
def test_sft_mistakes_are_found_before_the_weights_load(sft, no_weights, given, options, message):
    with pytest.raises(InputError, match=message):
        sft(given, **options)


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ({"tools": ["print"]}, {}, "tools"),
        ({"rollout_func": "print"}, {}, "rollout_func"),
        ({"environment_factory": dict}, {}, "environment_factory"),
        ({"reward_funcs": None}, {}, "reward_funcs"),
        ({"reward_funcs": "./absent-reward-model"}, {}, "absent-reward-model"),
        ({"reward_funcs": lambda completions, solution: 0}, {}, "solution"),
        ({}, {"reward_weights": [1.0, 2.0]}, "reward_weights"),
    ],
)
def test_grpo_mistakes_are_found_before_the_weights_load(grpo, no_weights, given, options, message):
    with pytest.raises(InputError, match=message):
        grpo(given, **options)


@pytest.mark.parametrize("name", ["prediction_step", "training_step", "_prepare_dataset", "_save_checkpoint"])
def test_an_override_that_would_never_run_is_refused(folder, name):
    subclass = type("Mine", (SFTTrainer,), {name: lambda self: None, "_my_helper": lambda self: None})
    with pytest.raises(InputError, match=f"Mine overrides {name},.*burnish.Learner"):
        subclass(folder)


def test_what_scripts_ask_of_a_trainer_is_answered_or_refused_by_name(sft, capsys):
    trainer = sft()
    accelerator = trainer.accelerator
    with accelerator.main_process_first():
        accelerator.print("[b]", 1, sep="-")
    assert capsys.readouterr().out == "[b]-1\n"
    assert (accelerator.is_main_process, accelerator.num_processes, trainer.hub_model_id) == (True, 1, None)
    assert accelerator.unwrap_model(trainer.model).device == accelerator.device


def test_an_adapter_for_a_classifier_is_refused_on_a_language_model(sft):
    with pytest.raises(InputError, match="Make it CAUSAL_LM"):
        sft({"peft_config": peft.LoraConfig(task_type="SEQ_CLS")})


def test_the_data_must_fit_the_models_vocabulary_and_positions(sft, grpo, caplog):
    tokenizer = transformers.AutoTokenizer.from_pretrained(INST)
    with pytest.raises(InputError, match="resize_token_embeddings"):
        sft({"model": tiny_model(), "processing_class": tokenizer})
    short = {
        "processing_class": tokenizer,
        "train_dataset": [{"text": "1", "prompt": "1"}, {"text": "1" * 9, "prompt": "1" * 8}],
    }
    uncut = partial(sft, max_length=None)
    for build, said in (
        (uncut, "its 10 tokens exceed the model's 8"),
        (grpo, "the prompt has 8 tokens, .* room for 7"),
    ):
        with pytest.raises(InputError, match=f"row 1: {said}"):
            build(short | {"model": tiny_model("gpt2", n_positions=8)})
    assert "The data uses none of the others" in caplog.text


def test_rewards_see_the_trainers_state_and_the_sampling_options(grpo):
    seen = []

    def reward(completion_ids, trainer_state, **kwargs):
        seen.append((trainer_state.global_step, trainer_state.max_steps, completion_ids))
        return [0.0, 1.0]

    grpo({"reward_funcs": reward}, generation_kwargs={"top_k": 1, "max_new_tokens": 2}).train()
    assert [(step, max_steps) for step, max_steps, _ in seen] == [(0, 2), (1, 2)]
    assert all(list(first) == list(second) and len(first) == 2 for *_, (first, second) in seen)


def test_a_short_run_that_learned_nothing_ends_with_a_warning(grpo, caplog):
    trainer = grpo({"reward_funcs": lambda completions: [0.35] * len(completions)})
    caplog.clear()
    trainer.train()
    assert any(record.levelname == "WARNING" and "reward" in record.message for record in caplog.records)


def test_a_callback_cannot_silently_fail_to_end_an_epoch(sft):
    class EndEpoch(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_epoch_stop = True

    with pytest.raises(InputError, match="should_epoch_stop"):
        sft({"callbacks": [EndEpoch]}).train()
