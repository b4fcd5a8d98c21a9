"""`evaluate()` as scripts use it, and beside TRL's."""

import json
from pathlib import Path

import numpy as np
import pytest
import transformers
import trl
from agents import build as build_agent
from agents import call, scripted, user
from algorithms.test_every_method import ANSWERED, ASKED, LABELLED, PAIRED, reward
from datasets import Dataset
from pictured import answer, noise, save_seeing, says, small_processor
from tiny import letter_tokenizer, save_lettered

import burnish
from burnish import InputError
from burnish.cli import main

QUIET = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("evaluated")
    return save_lettered(root / "model"), save_lettered(root / "other", seed=1)


@pytest.fixture
def build(models, tmp_path):
    def make(method="SFT", rows=ANSWERED, given=None, *, lib=burnish, **options):
        tokenizer = letter_tokenizer()
        tokenizer.pad_token = "¿"
        arguments = {"model": models[0], "processing_class": tokenizer}
        arguments |= dict.fromkeys(("train_dataset", "eval_dataset"), Dataset.from_list(rows))
        if method in ("DPO", "KTO"):
            arguments["ref_model"] = transformers.AutoModelForCausalLM.from_pretrained(models[1])
        if method == "Reward":
            transformers.set_seed(0)
            classifier = transformers.AutoModelForSequenceClassification
            arguments["model"] = classifier.from_pretrained(models[0], num_labels=1)
        args = getattr(lib, f"{method}Config")(str(tmp_path / "out"), **QUIET | options)
        return getattr(lib, f"{method}Trainer")(args=args, **arguments | (given or {}))

    return make


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("method", "rows"),
    [("SFT", ANSWERED), ("DPO", PAIRED), ("KTO", LABELLED), ("KTO", PAIRED[:6]), ("Reward", PAIRED)],
)
def test_metrics_and_predictions_are_trls_where_one_batch_holds_all(build, method, rows):
    seen = []

    def compute_metrics(prediction):
        seen.append(prediction)
        return {"mine": np.float32(2)}

    # As plain text, since TRL also trains the newline after a turn's stop token.
    rows = [{key: value[-1]["content"] if isinstance(value, list) else value for key, value in r.items()} for r in rows]
    sizes = {"per_device_eval_batch_size": 12, "per_device_train_batch_size": 12}
    ours, theirs = (
        build(
            method, rows, {"compute_metrics": compute_metrics}, lib=lib, include_for_metrics=["inputs", "loss"], **sizes
        ).evaluate()
        for lib in (burnish, trl)
    )
    names = [name for name in theirs if not name.endswith(("time", "per_second"))]
    assert {name: ours[name] for name in names} == pytest.approx({n: theirs[n] for n in names}, rel=1e-4, abs=1e-5)
    found, expected = seen
    count = len(expected.predictions)  # TRL keeps as many as there are rows, which loses sides of pairs
    assert len(found.predictions) == (24 if method in ("DPO", "Reward") else 12)
    assert np.array_equal(found.inputs[:count], expected.inputs)
    assert np.array_equal(found.label_ids[:count], expected.label_ids)
    assert found.losses == pytest.approx(expected.losses, rel=1e-4)
    real = slice(None) if method == "Reward" else expected.inputs != letter_tokenizer().convert_tokens_to_ids("¿")
    assert np.allclose(found.predictions[:count][real], expected.predictions[real], atol=1e-4)


def test_predictions_can_be_reduced_and_taken_batch_by_batch(build):
    def count(prediction):
        guesses, labels = prediction.predictions[:, :-1], prediction.label_ids[:, 1:]
        return np.array([int((guesses == labels)[labels != -100].sum()), int((labels != -100).sum())])

    def accuracy(prediction):
        return {"accuracy": np.divide(*count(prediction))}

    def running(prediction, compute_result):
        batches.append(count(prediction))
        return {"accuracy": np.divide(*sum(batches))} if compute_result else None

    batches, given = [], {"compute_metrics": accuracy, "preprocess_logits_for_metrics": lambda x, _: x.argmax(-1)}
    trainer = build(given=given, per_device_eval_batch_size=5, learning_rate=0.02, max_steps=4)
    trainer.train()
    metrics = trainer.evaluate()
    assert metrics["eval_accuracy"] == pytest.approx(metrics["eval_mean_token_accuracy"]) != 0
    trainer.args.batch_eval_metrics = True
    with pytest.raises(InputError, match="compute_result"):
        trainer.evaluate()
    trainer.compute_metrics = running
    assert trainer.evaluate()["eval_accuracy"] == metrics["eval_accuracy"]
    assert len(batches) == 3
    trainer.args.prediction_loss_only = True
    assert "eval_accuracy" not in trainer.evaluate()


def test_sets_are_chosen_and_named_as_in_transformers(build):
    sets = {"a": ANSWERED[:3], "b": Dataset.from_list(ANSWERED[3:]).to_iterable_dataset()}
    trainer = build(given={"eval_dataset": sets}, max_steps=1, per_device_train_batch_size=1)
    both = trainer.evaluate()
    assert [{"eval_a_loss", "eval_b_loss"} & entry.keys() for entry in trainer.state.log_history] == [
        {"eval_a_loss"},
        {"eval_b_loss"},
    ]
    assert trainer.evaluate("a")["eval_loss"] == both["eval_a_loss"]
    assert trainer.evaluate(ANSWERED[3:], metric_key_prefix="test")["test_loss"] == both["eval_b_loss"]
    assert trainer.evaluate({"c": ANSWERED[:3]})["eval_c_loss"] == both["eval_a_loss"]
    with pytest.raises(InputError, match=r"no set 'c'\. It has: a, b"):
        trainer.evaluate("c")


def test_what_cannot_be_evaluated_is_refused(build):
    with pytest.raises(InputError, match="eval_strategy needs rows"):
        build(given={"eval_dataset": None}, eval_strategy="epoch")
    with pytest.raises(InputError, match="nothing to evaluate on"):
        build(given={"eval_dataset": None}).evaluate()
    with pytest.raises(InputError, match="compute_metrics is not supported by OnlineDPOTrainer"):
        build("OnlineDPO", ASKED, {"reward_funcs": reward, "compute_metrics": dict})
    rows = [row | {"solution": "1"} for row in ASKED]
    given = {"reward_funcs": lambda solution: [0.0] * len(solution), "eval_dataset": ASKED}
    with pytest.raises(InputError, match="eval_dataset: Reward function <lambda> requires 'solution'"):
        build("GRPO", rows, given, eval_strategy="epoch").train()


def test_eval_packing_overrides_packing(build):
    wrapped = {"packing_strategy": "wrapped", "max_length": 60}
    plain, packed = (build(packing=packing, **wrapped).evaluate()["eval_loss"] for packing in (False, True))
    assert plain != packed
    assert build(packing=True, eval_packing=False, **wrapped).evaluate()["eval_loss"] == plain
    assert build(eval_packing=True, **wrapped).evaluate()["eval_loss"] == packed


def test_the_schedule_and_early_stopping(build):
    def steps(given=None, **options):
        trainer = build(given=given, max_steps=6, per_device_train_batch_size=4, **options)
        trainer.train()
        return [entry["step"] for entry in trainer.state.log_history if "eval_loss" in entry]

    assert steps(eval_strategy="epoch") == [3, 6]
    assert steps(eval_strategy="steps", eval_steps=2, eval_delay=3, eval_on_start=True) == [0, 4, 6]
    patient = {"callbacks": [transformers.EarlyStoppingCallback(2)]}
    assert steps(patient, eval_strategy="steps", eval_steps=1, metric_for_best_model="loss", learning_rate=0) == [
        1,
        2,
        3,
    ]


def test_episodes_are_evaluated_in_environments_of_their_own(tmp_path):
    def run(**options):
        resets = []

        class Counter:
            count = 0

            def reset(self, task, seed):
                self.count += 1
                resets.append((task, seed, self.count))

            def bump(self) -> int:
                """Bumps."""
                return self.count

        sets = {name: [{"prompt": user("Go"), "task": name}] for name in ("train_dataset", "eval_dataset")}
        trainer = build_agent(tmp_path, options={"max_steps": 2} | options, environment_factory=Counter, **sets)
        with scripted(trainer.chat, call("bump"), "Done"):
            trainer.train()
        return trainer, {name: [rest for task, *rest in resets if task == name] for name in sets}

    (_, plain), (trainer, resets) = run(), run(eval_strategy="steps", eval_steps=1)
    assert resets["train_dataset"] == plain["train_dataset"]
    assert len(resets["eval_dataset"]) == 4
    assert len({seed for seed, _ in resets["eval_dataset"]}) == 1
    assert trainer.state.log_history[1]["eval_tools/call_frequency"] == 1


def test_images_reach_the_loss_and_the_predictions(tmp_path):
    def loss(prediction):
        logits, labels = prediction.predictions[:, :-1], prediction.label_ids[:, 1:]
        logits, labels = logits[labels != -100], labels[labels != -100]
        return {"again": np.mean(np.logaddexp.reduce(logits, -1) - logits[np.arange(len(labels)), labels])}

    first, second = ([{"prompt": says(noise(n), "What is it?"), "completion": answer("Noise.")}] for n in (0, 1))
    model, args = save_seeing(tmp_path, small_processor()), burnish.SFTConfig(str(tmp_path / "out"), **QUIET)
    metrics = burnish.SFTTrainer(model, args, eval_dataset={"a": first, "b": second}, compute_metrics=loss).evaluate()
    assert metrics["eval_a_loss"] != metrics["eval_b_loss"]
    assert metrics["eval_a_again"] == pytest.approx(metrics["eval_a_loss"], rel=1e-5)


@pytest.fixture
def command(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    for name, rows in {"data/train": ANSWERED, "data/test": ANSWERED[:5], "other": ANSWERED[:2]}.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("mix.yaml").write_text("datasets:\n- path: data/train.jsonl")
    common = f"sft --model_name_or_path {models[0]} --output_dir out --max_steps 1 --save_strategy no"
    return lambda flags: main(f"{common} {flags}".split())


@pytest.mark.parametrize(
    ("flags", "num_rows"),
    [
        ("--dataset_name data", 5),
        ("--dataset_name data --dataset_test_split train", 12),
        ("--dataset_name data/train.jsonl --eval_dataset_name other.jsonl", 2),
        ("--config mix.yaml --test_split_size 3", 3),
    ],
)
def test_the_command_evaluates(command, flags, num_rows, caplog, capsys):
    assert not command(f"{flags} --eval_strategy steps --eval_steps 1")
    assert f"eval_dataset: Kept {num_rows} of {num_rows} rows" in caplog.text
    header, _, row, _ = map(str.split, capsys.readouterr().out.splitlines())
    assert (header[1], row[-1]) == ("loss", "eval") and float(row[1]) > 0


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--dataset_name other.jsonl --eval_strategy epoch", "no split 'test'. It has: train. To evaluate"),
        ("--config mix.yaml --eval_strategy epoch", "no rows to evaluate on"),
        ("--dataset_name data --eval_dataset_name other.jsonl", "without --eval_strategy"),
    ],
)
def test_the_command_says_where_rows_to_evaluate_on_come_from(command, flags, said, capsys):
    assert command(flags)
    assert said in capsys.readouterr().err
