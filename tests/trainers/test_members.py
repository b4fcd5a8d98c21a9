"""Each public member of TRL's stable trainers is served, or refused with a remedy, when it is read or assigned."""

import numpy as np
import pytest
import torch
import trl
from algorithms.test_every_method import ANSWERED, ASKED, CASES, PAIRED
from datasets import Dataset
from hub_stand_in import standing_in
from peft import LoraConfig
from plain import flat_weights
from resuming import Runs
from transformers import AutoModelForCausalLM, TrainerCallback, pipeline

import burnish
from burnish import InputError

STABLE = ["sft", "dpo", "kto", "reward", "grpo", "rloo"]
QUICK = {"max_steps": 2, "save_strategy": "no"}
# Another test shows the effect of assigning each of these, or the trainer calls it where TRL's does.
HONOURED = """args compute_metrics control eval_dataset lr_scheduler optimizer optimizer_cls_and_kwargs
    preprocess_logits_for_metrics train_dataset create_optimizer create_optimizer_and_scheduler create_scheduler
    create_model_card evaluate get_decay_parameter_names get_optimizer_cls_and_kwargs log save_model train"""
HONOURED_BY_SFT = "compute_loss compute_loss_func loss_is_scaled_for_ga model_accepts_loss_kwargs"
# These bear on no update in TRL either.
INERT = """add_callback can_return_loss end get_learning_rates get_num_trainable_parameters get_optimizer_group
    is_local_process_zero is_world_process_zero label_names log_metrics metrics_format pop_callback predict push_to_hub
    remove_callback save_metrics save_state"""
# burnish's own values, which differ from TRL's on purpose.
DIFFERENT = {"can_return_loss", "is_fsdp_xla_enabled", "is_fsdp_xla_v1_enabled", "is_fsdp_xla_v2_enabled"}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("members"))


def built(runs, case, library, **arguments):
    """A trainer with its library's default options."""
    name, rows, _, given = CASES[case]
    config = getattr(library, f"{name}Config")(str(runs.root / "out"), bf16=False, use_cpu=True, disable_tqdm=True)
    given = {"train_dataset": Dataset.from_list(rows)} | given | arguments
    return getattr(library, f"{name}Trainer")(runs.model, args=config, **given)


@pytest.mark.parametrize("case", STABLE)
def test_every_member_is_served_or_refused_and_no_assignment_is_ignored(runs, case):
    trainer, theirs = built(runs, case, burnish), built(runs, case, trl)
    names, differing, accepted = [name for name in dir(theirs) if not name.startswith("_")], set(), set()
    for name in names:
        try:
            value, expected = getattr(trainer, name), getattr(theirs, name)
        except InputError as error:
            assert name in str(error) and str(error).count(". ") and not hasattr(trainer, name)
            continue
        is_plain = isinstance(expected, bool | int | float | str | None)
        if value != expected if is_plain else value is None:
            differing.add(name)
    assert not differing - DIFFERENT
    for name in set(names) - {*HONOURED.split(), *INERT.split(), *HONOURED_BY_SFT.split() * (case == "sft")}:
        try:
            setattr(trainer, name, object())
            accepted.add(name)
        except InputError as error:
            assert name in str(error)
    assert not accepted


def test_a_name_that_trl_lacks_is_a_plain_attribute_error(runs):
    trainer = runs("sft")
    for owner in (trainer, trainer.accelerator):
        with pytest.raises(AttributeError, match="no attribute 'colour'") as caught:
            _ = owner.colour
        assert not isinstance(caught.value, InputError)
    with pytest.raises(InputError, match=r"accelerator.backward is not served.*burnish.Learner"):
        trainer.accelerator.backward(torch.zeros(()))


def test_the_accelerator_answers_as_accelerates_does(runs):
    def answers(accelerator):
        names = "device distributed_type is_fsdp2 is_last_process mixed_precision num_processes use_distributed"
        found = [getattr(owner, name) for owner in (accelerator, accelerator.state) for name in names.split()]
        values = torch.tensor([1.0, 3.0])
        found += [accelerator.gather_for_metrics(values).tolist(), accelerator.gather_for_metrics(["a"])]
        found += [accelerator.reduce(values, "mean").tolist(), getattr(accelerator.state, "fsdp_plugin", None)]
        return [*found, accelerator.state.deepspeed_plugin]

    assert answers(runs("sft").accelerator) == answers(built(runs, "sft", trl).accelerator)


@pytest.mark.parametrize("case", ["sft", "dpo", "reward"])
def test_predict_gives_trls_outputs_and_logs_nothing(runs, case):
    class Hear(TrainerCallback):
        def on_predict(self, args, state, control, metrics, **_):
            heard.append(metrics)

    texts, heard = [{"prompt": "ab", "completion": "cd", "chosen": "ef", "rejected": "gh"}], []
    rows = Dataset.from_list(texts * 2).remove_columns("completion" if case != "sft" else ["chosen", "rejected"])
    model = {"compute_metrics": lambda found: {"rows": len(found.predictions)}, "train_dataset": rows}
    trainer = built(runs, case, burnish, callbacks=[Hear], **model)
    found = trainer.predict(rows)
    theirs = built(runs, case, trl, **model)
    theirs.model.load_state_dict(trainer.model.state_dict())
    expected = theirs.predict(theirs.train_dataset)
    assert found.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], rel=1e-5)
    assert heard == [found.metrics] and found.metrics["test_rows"] and not trainer.state.log_history
    # TRL keeps as many outputs as there are rows, and so loses a pair's rejected side.
    assert len(found.predictions) == (2 if case == "sft" else 4)
    np.testing.assert_allclose(found.predictions[:2], expected.predictions, atol=1e-4)
    np.testing.assert_array_equal(found.label_ids if case == "reward" else found.label_ids[:2], expected.label_ids)


def test_predict_gives_only_metrics_where_rows_have_no_labels(runs):
    predictions, labels, metrics = runs("grpo").predict(ASKED[:2])
    assert predictions is labels is None and metrics["test_reward"] > 0


def test_ref_model_is_the_reference_that_training_reads(runs):
    assert runs("dpo", peft_config=LoraConfig(r=2)).ref_model is runs("grpo", {"beta": 0}).ref_model is None
    given = AutoModelForCausalLM.from_pretrained(runs.model)
    assert runs("dpo", ref_model=given).ref_model is given
    trainer = runs("dpo", QUICK)
    trainer.train()
    assert torch.equal(flat_weights(trainer.ref_model), flat_weights(given))
    assert trainer.evaluate(PAIRED)["eval_rewards/chosen"] != 0
    trainer.ref_model.load_state_dict(trainer.model.state_dict())
    assert trainer.evaluate(PAIRED)["eval_rewards/chosen"] == 0


def test_a_merged_model_is_saved_and_pushed_but_not_trained(runs, monkeypatch):
    trainer, ids = runs("sft", QUICK | {"hub_model_id": "me/out"}, peft_config=LoraConfig(r=2)), torch.arange(9)[None]
    trainer.model = trainer.model.to("cpu")
    trainer.train()
    trainer.save_model()
    expected = trainer.model(ids).logits
    trainer.model = trainer.model.merge_and_unload()
    trainer.save_model()
    loaded = pipeline("text-generation", trainer.args.output_dir).model
    assert not getattr(loaded, "peft_config", None) and trainer.model_wrapped is trainer.model
    torch.testing.assert_close(loaded(ids).logits, expected, atol=1e-4, rtol=0)
    with standing_in(monkeypatch) as hub:
        trainer.push_to_hub()
    files = hub.files["me/out", "main"]
    assert "model.safetensors" in files and b"library_name: transformers" in files["README.md"]
    for call in (trainer.train, lambda: trainer.evaluate(ANSWERED)):
        with pytest.raises(InputError, match="give it to a new trainer"):
            call()


def test_an_assigned_recipe_builds_the_optimizer(runs):
    trainer = runs("sft", QUICK)
    trainer.optimizer_cls_and_kwargs = torch.optim.SGD, {"lr": 0.5}
    trainer.create_optimizer_and_scheduler(num_training_steps=2)
    assert isinstance(trainer.optimizer, torch.optim.SGD) and trainer.get_learning_rates() == [0.5, 0.5]
    with pytest.raises(InputError, match=r"Set trainer.optimizer to None"):
        trainer.optimizer_cls_and_kwargs = None
