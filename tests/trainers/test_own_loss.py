"""An overridden `compute_loss`, `compute_loss_func`, label smoothing and NEFTune, each against TRL."""

import peft
import pytest
import torch
import transformers
import trl
from collators import (
    ACCUMULATED,
    ANSWERED,
    TEXTS,
    compare,
    focal,
    from_logits,
    pad,
    padding_tokenizer,
    token_losses,
    with_loss,
    with_weights,
)
from paired import assert_same, build, lettered, run, train
from plain import distance

import burnish
from burnish import InputError

METRICS = ("entropy", "mean_token_accuracy")
PADDED = "runs on padded batches"
PACKING = {"packing": True, "max_length": 50, "per_device_train_batch_size": 2}


def squared(model, inputs, count, inherited):
    return inherited(model, inputs, num_items_in_batch=count).square() / 8


def models_mean(model, inputs, count, inherited):
    return model(**inputs).loss


def models_share(model, inputs, count, inherited):
    return 2 * model(**inputs, num_items_in_batch=count).loss


def reads_padding(model, inputs, count, inherited):
    outputs = model(**inputs)
    return outputs.loss + outputs.logits.logsumexp(-1).square().mean()


def reads_states(model, inputs, count, inherited):
    states = model(**inputs, output_hidden_states=True).hidden_states[1]
    return inherited(model, inputs, num_items_in_batch=count) + states[inputs["labels"] != -100].square().mean()


def selects_by_entropy(model, inputs, count, inherited):
    labels, logits = inputs.pop("labels"), model(**inputs).logits
    entropy = torch.distributions.Categorical(logits=logits[:, :-1].detach()).entropy()
    return (token_losses(logits, labels) * (entropy >= entropy.median())).sum() / count


def hooks_a_layer(model, inputs, count, inherited):
    states = []
    with model.model.layers[0].register_forward_hook(lambda _, __, output: states.append(output)):
        return model(**inputs).loss + states[0][:, :8].mean(1).square().mean()


def bypasses_the_proxy(model, inputs, count, inherited):
    labels = inputs.pop("labels")
    return 2 * token_losses(model.lm_head(model.model(**inputs).last_hidden_state), labels).sum() / count


@pytest.mark.parametrize(
    ("loss", "options"),
    [(squared, PACKING), *((loss, ACCUMULATED) for loss in (squared, models_mean, models_share, from_logits))],
)
def test_an_override_gives_trls_update_without_computing_padding(loss, options, tmp_path, caplog):
    logs = compare(ANSWERED, options, tmp_path, loss=loss, metrics=METRICS if options is PACKING else ())
    assert logs[0]["tokens_saved_by_sharing"] > 0.2
    assert PADDED not in caplog.text


@pytest.mark.parametrize(
    ("loss", "reason", "checkpointing"),
    [
        (reads_padding, "logits at padding", True),
        (selects_by_entropy, "logits at padding", False),
        (reads_states, "hidden_states", True),
        (hooks_a_layer, "hook on model.layers.0", False),
    ],
)
def test_any_other_loss_gets_the_padded_batch_and_that_is_said_once(loss, reason, checkpointing, tmp_path, caplog):
    options = ACCUMULATED | {"activation_checkpointing": checkpointing}
    compare(ANSWERED, options, tmp_path, loss=loss, processing_class=padding_tokenizer())
    [notice] = [message for message in caplog.messages if PADDED in message]
    assert reason in notice


def test_packed_documents_stay_apart_and_layers_are_recomputed_when_the_model_is_called_directly(tmp_path):
    passes, options = [], PACKING | {"activation_checkpointing": True}
    compare(ANSWERED, options, tmp_path, loss=bypasses_the_proxy)
    trainer = build(with_loss(burnish, bypasses_the_proxy), "SFT", ANSWERED, options | {"max_steps": 1}, tmp_path)
    trainer.model.model.layers[0].mlp.gate_proj.register_forward_pre_hook(lambda *_: passes.append(1))
    trainer.train()
    assert len(passes) == 2 and trainer.model.config.use_cache


def test_a_loss_gets_the_collators_own_mapping_and_what_the_config_asks_for_and_can_log_as_trls_does(tmp_path):
    class Mine(burnish.SFTTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs = model(**inputs)
            mode = "train" if self.model.training else "eval"
            self._metrics[mode]["states"].append(len(outputs.hidden_states))
            self._metrics[mode]["rows"].append(len(inputs.input_ids))
            return outputs.loss

    library = type("burnish", (), {"SFTTrainer": Mine, "SFTConfig": burnish.SFTConfig})
    trainer = build(library, "SFT", ANSWERED, ACCUMULATED, tmp_path, data_collator=pad)
    trainer.model.config.output_hidden_states = True
    assert [(entry["states"], entry["rows"]) for entry in train(trainer)[1]] == [(3, 2), (3, 1.5)]
    assert trainer.evaluate(ANSWERED)["eval_rows"] == 7


def test_the_default_collator_can_be_changed_in_place(tmp_path):
    trainer = build(burnish, "SFT", ANSWERED, {}, tmp_path)
    trainer.data_collator.pad_to_multiple_of = 64
    assert next(iter(trainer.get_train_dataloader()))["input_ids"].shape == (3, 64)


@pytest.mark.parametrize("attributes", [{"model_accepts_loss_kwargs": False}, {"loss_is_scaled_for_ga": False}])
def test_losses_are_averaged_over_the_accumulation_on_request(attributes, tmp_path):
    compare(ANSWERED, ACCUMULATED, tmp_path, loss=from_logits, attributes=attributes)


def test_a_collator_hands_a_column_to_the_loss(tmp_path):
    def weighted(model, inputs, count, inherited):
        weights, labels = inputs.pop("weight"), inputs.pop("labels")
        return weights @ token_losses(model(**inputs).logits, labels).sum(1) / count

    compare(TEXTS, {"remove_unused_columns": False}, tmp_path, loss=weighted, data_collator=with_weights)


def test_a_loss_can_compare_an_adapter_with_its_base(tmp_path):
    def anchored(model, inputs, count, inherited):
        assert isinstance(model, peft.PeftModel)
        outputs = model(**inputs)
        with torch.no_grad(), model.disable_adapter():
            base = model(inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
        return outputs.loss + (outputs.logits - base)[inputs["attention_mask"] == 1].square().mean()

    model = peft.get_peft_model(lettered(), peft.LoraConfig(r=4, init_lora_weights=False))
    compare(ANSWERED, {}, tmp_path, loss=anchored, model=model)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("assigned", [False, True])
def test_a_loss_function_gives_trls_update(assigned, tmp_path):
    given = {"prepare": lambda t: setattr(t, "compute_loss_func", focal)} if assigned else {"compute_loss_func": focal}
    compare(ANSWERED, ACCUMULATED | {"learning_rate": 0.005}, tmp_path, **given)
    logs = (
        run(burnish, "SFT", ANSWERED, {}, tmp_path, compute_loss_func=focal)[1],
        run(burnish, "SFT", ANSWERED, {}, tmp_path)[1],
    )
    assert logs[0][0]["entropy"] == pytest.approx(logs[1][0]["entropy"])


def test_a_loss_that_is_assigned_to_the_trainer_is_called(tmp_path):
    def assign(trainer):
        trainer.compute_loss = lambda model, inputs, **_: from_logits(model, inputs, None, None)

    compare(ANSWERED, {}, tmp_path, prepare=assign)


@pytest.mark.parametrize("loss", [squared, from_logits])
def test_evaluation_reports_the_users_loss_as_trl_does(loss, tmp_path):
    options = {"per_device_eval_batch_size": 3}
    ours, theirs = (build(with_loss(library, loss), "SFT", ANSWERED, options, tmp_path) for library in (burnish, trl))
    assert ours.evaluate(ANSWERED)["eval_loss"] == pytest.approx(theirs.evaluate(theirs.train_dataset)["eval_loss"])


def test_an_override_that_only_passes_on_changes_nothing_in_bf16_too(tmp_path):
    passing = with_loss(burnish, lambda model, inputs, count, inherited: inherited(model, inputs, False, count))
    for options, tolerance in (({}, 1e-5), ({"bf16": True}, 0.05)):
        runs = [run(library, "SFT", ANSWERED, ACCUMULATED | options, tmp_path) for library in (passing, burnish)]
        assert distance(runs[0][0], runs[1][0]) < tolerance


def test_the_outputs_of_the_inherited_loss_have_their_gradient(tmp_path):
    def through(model, inputs, count, inherited):
        loss, outputs = inherited(model, inputs, return_outputs=True, num_items_in_batch=count)
        return (loss + token_losses(outputs.logits, inputs["labels"]).sum() / count) / 2

    assert_same(*(run(each, "SFT", ANSWERED, {}, tmp_path) for each in (with_loss(burnish, through), burnish)), METRICS)


def test_the_inherited_loss_can_be_called_on_the_plain_model(tmp_path):
    trainer = build(burnish, "SFT", ANSWERED, {}, tmp_path)
    batch = trainer.data_collator([{"input_ids": [3, 4, 5]}, {"input_ids": [6, 7]}])
    torch.testing.assert_close(trainer.compute_loss(trainer.model, batch), trainer.model(**batch).loss)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_label_smoothing_is_trls(tmp_path):
    compare(ANSWERED, ACCUMULATED | {"label_smoothing_factor": 0.2}, tmp_path)


def test_neftune_is_trls_given_the_same_draws(tmp_path):
    class Reseed(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            torch.manual_seed(state.global_step)

    compare(ANSWERED, ACCUMULATED | {"neftune_noise_alpha": 5.0}, tmp_path, callbacks=[Reseed()])


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda model, inputs, *_: model(**inputs).logits, r"one number, not a tensor of the shape \[3, "),
        (lambda model, inputs, *_: model(**inputs), "not CausalLMOutput"),
        (lambda model, inputs, *_: model(**inputs).loss.detach(), "no gradient"),
    ],
)
def test_a_faulty_loss_is_refused(loss, message, tmp_path):
    with pytest.raises(InputError, match=message):
        run(with_loss(burnish, loss), "SFT", ANSWERED, {}, tmp_path)


@pytest.mark.parametrize("options", [{"loss_type": "dft"}, {"label_smoothing_factor": 0.1}])
def test_a_loss_function_is_refused_beside_an_option_that_it_would_hide(options, tmp_path):
    with pytest.raises(InputError, match=f"loss that {next(iter(options))} chooses"):
        build(burnish, "SFT", ANSWERED, options, tmp_path, compute_loss_func=focal)
