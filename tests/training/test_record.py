import errno
import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import transformers
from agents import add, call, play
from peft import LoraConfig
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import save_lettered

import burnish
from burnish import InputError
from burnish.algorithms.base import Step
from burnish.rollouts.rewards import logged_as
from burnish.runtime import records
from burnish.runtime.records import read_record
from burnish.runtime.redaction import redacted
from burnish.sequence import Episode, Sequence
from burnish.trainers.description import make_recorder
from burnish.training.monitoring.metrics import Outcome
from burnish.training.monitoring.samples import SampleDescriber

OPTIONS = {"use_cpu": True, "bf16": False, "disable_tqdm": True, "logging_steps": 1, "save_strategy": "no"}
PROMPTS = [{"prompt": word} for word in ("one", "two", "three", "four")]
PAIRS = [{"prompt": "Say", "chosen": " yes", "rejected": " no"}] * 2


def first(completion_ids, **_):
    return [float(ids[0]) for ids in completion_ids]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_lettered(tmp_path_factory.mktemp("model"))


@pytest.fixture
def make(model, tmp_path):
    def build(method, rows, given=None, **options):
        options = OPTIONS | {"max_steps": 3, "per_device_train_batch_size": 4} | options
        args = getattr(burnish, f"{method}Config")(str(tmp_path), **options)
        return getattr(burnish, f"{method}Trainer")(model=model, args=args, train_dataset=rows, **given or {})

    return build


@pytest.fixture
def grpo(make):
    def build(rewards=first, rows=PROMPTS, given=None, **options):
        options = {"num_generations": 2, "max_completion_length": 4, "learning_rate": 1e-3} | options
        return make("GRPO", rows, {"reward_funcs": rewards} | (given or {}), **options)

    return build


def spans(episode):
    return [(span["text"], span["trained"]) for span in episode["spans"]]


def strictly(path):
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]


def test_a_run_records_its_options_its_steps_and_its_groups(grpo, tmp_path):
    seen = []

    def never(completions, **_):
        seen.append(completions)
        return [None] * len(completions)

    trainer = grpo([first, never], given={"peft_config": LoraConfig(r=2)}, reward_weights=[2, 1], run_name="mine")
    trainer.train()
    record = read_record(tmp_path)
    run = record.run
    assert (run["name"], run["trainer"], run["status"], run["max_steps"]) == ("mine", "GRPOTrainer", "finished", 3)
    assert (run["config"]["num_generations"], run["config"]["layout"], run["peft"]["r"]) == (2, None, 2)
    assert (run["chosen"]["device"], run["chosen"]["precision"], run["chosen"]["layout"]) == ("cpu", "float32", "tree")
    assert (run["versions"]["transformers"], run["data"]["num_rows"]) == (transformers.__version__, 4)
    assert run["summary"]["train_runtime"] > 0
    for line, entry in zip(record.steps, trainer.state.log_history[:-1], strict=True):
        names = ("loss", "grad_norm", "reward", "entropy", "rewards/first/mean")
        assert [line["metrics"][name] for name in names] == pytest.approx([entry[name] for name in names], rel=1e-6)
        assert line["step"] == entry["step"] and line["seconds"]["sampling"] > 0
    assert record.steps[-1]["elapsed"] == pytest.approx(sum(sum(s["seconds"].values()) for s in record.steps), abs=1e-3)
    assert [sample["step"] for sample in record.samples] == [1, 1, 2, 2, 3, 3]
    episodes = [episode for sample in record.samples for episode in sample["episodes"]]
    for episode, completion in zip(episodes, (text for batch in seen for text in batch), strict=True):
        (prompt, read), (written, trained) = spans(episode)
        assert {"prompt": prompt} in PROMPTS and (read, trained) == (False, True)
        assert written.replace("<|im_end|>", "").replace("<|im_start|>", "") == completion
        assert (episode["reward"], episode["rewards"]["never"]) == (2 * episode["rewards"]["first"], None)
    for one, other in (sample["episodes"] for sample in record.samples):
        assert np.sign(one["advantage"]) == np.sign(one["reward"] - other["reward"]) == -np.sign(other["advantage"])
    assert all(map(strictly, record.folder.glob("*.jsonl")))


def test_an_episode_shows_its_tool_calls_and_trains_only_the_models_turns(tmp_path):
    play(tmp_path, call("add", a=2, b=3), "Five", tools=[add])
    episode = read_record(tmp_path / "out").samples[0]["episodes"][0]
    assert episode["tool_calls"] == [{"name": "add", "arguments": {"a": 2, "b": 3}, "result": "5"}]
    assert [trained for _, trained in spans(episode)] == [False, True, False, True]
    assert "5" in spans(episode)[2][0] and spans(episode)[3][0].startswith("Five") and episode["ending"] == "answer"


def test_episodes_that_a_filter_left_out_are_marked(make, tmp_path):
    options = {"num_generations": 4, "num_remains_in_group": 2, "group_filter": "shortest", "max_completion_length": 2}
    make("GFPO", PROMPTS, {"reward_funcs": first}, max_steps=1, **options).train()
    episodes = read_record(tmp_path).samples[0]["episodes"]
    assert sorted(("masked" in e, "advantage" in e) for e in episodes) == [(False, True)] * 2 + [(True, False)] * 2


def test_an_offline_method_shows_its_sequences_and_its_warnings(make, tmp_path):
    make("DPO", [*PAIRS, {"prompt": "Say", "chosen": " yes", "rejected": " no" * 9}], max_length=9, max_steps=1).train()
    record = read_record(tmp_path)
    chosen, rejected = record.samples[0]["episodes"]
    assert (chosen["label"], rejected["label"]) == ("chosen", "rejected")
    assert spans(chosen) == [("Say", False), (" yes<|im_end|>", True)]
    assert any(line["step"] == 0 and "cut to 9 tokens" in line["message"] for line in record.warnings)


def test_spans_keep_the_space_that_a_tokenizer_drops_at_the_start():
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"</s>": 0, "▁a": 1, "▁b": 2}, "</s>"))
    backend.pre_tokenizer, backend.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    chat = burnish.Chat(transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>"))
    (sample,) = SampleDescriber(chat, {}).units(Step([(Sequence.from_completion([1, 1], [2, 2]),)], None, 0, 0))
    assert spans(sample["episodes"][0]) == [("a a", False), (" b b", True)]


def test_a_long_run_of_long_episodes_has_a_bounded_record(grpo, tmp_path):
    trainer = grpo()
    sequence = Sequence.from_completion([20] * 10, [30] * 20_000)
    step = Step([], None, 0, 0, groups=[[Episode(sequence, "length", np.ones(1), "")] * 4] * 3)
    facts, splits = {"trainer": "GRPOTrainer", "max_steps": 1000, "headline": "reward"}, trainer._splits
    recorder = make_recorder(trainer._method, splits.train, splits.held_out, trainer.learner, facts)
    recorder.begin(0)
    for number in [*range(1, 41), 1000]:
        recorder.step(number, step, Outcome(math.inf, 1, 1, 0, 1, 1, 1, 1, 0, 0, {"odd": math.nan}))
    record = read_record(tmp_path)
    assert [sample["step"] for sample in record.samples] == [1, 11, 21, 31, 1000]
    assert (record.folder / "samples.jsonl").stat().st_size < 5 * 35_000
    prompt, head, middle, tail = record.samples[0]["episodes"][0]["spans"]
    assert len(prompt["text"]) == 10 and len(head["text"]) + middle["omitted"] + len(tail["text"]) == 20_000
    assert strictly(record.folder / "steps.jsonl")[0]["metrics"]["loss"] is None


def test_the_best_and_the_worst_of_long_episodes_share_the_room(model):
    sequence = Sequence.from_completion([20] * 10, [30] * 20_000)
    groups = [[Episode(sequence, "length", np.array([reward]), "")] * 2 for reward in (1.0, 0.0, 1.0, 2.0)]
    describer = SampleDescriber(burnish.Chat(transformers.AutoTokenizer.from_pretrained(model)), {"judge": 1.0})
    samples = describer.groups(Step([], None, 0, 0, groups=groups))
    assert [(s["holds"], s["episodes"][0]["reward"], s["of"]) for s in samples] == [(["worst"], 0, 4), (["best"], 2, 4)]
    assert 32_000 < sum(len(text) for s in samples for e in s["episodes"] for text, _ in spans(e)) <= 32_768


def test_no_secret_reaches_the_record(grpo, tmp_path):
    options = {"hub_token": "SECRET", "model_init_kwargs": {"token": "SECRET"}, "eos_token": "<|im_end|>"}
    grpo(vllm_server_base_url="https://me:SECRET@example.invalid/v1?sig=SECRET", max_steps=1, **options).train()
    assert not any("SECRET" in path.read_text() for path in (tmp_path / "record").iterdir())
    config = read_record(tmp_path).run["config"]
    assert (config["eos_token"], config["hub_token"]) == ("<|im_end|>", "<hidden>")
    assert config["vllm_server_base_url"] == "https://<hidden>@example.invalid/v1?<hidden>"
    nested = {"headers": {"Authorization": "Bearer x", "X-Api-Key": "x"}, "note": "hf_" + "a" * 34, "max_tokens": 3}
    hidden = {"Authorization": "<hidden>", "X-Api-Key": "<hidden>"}
    assert redacted(nested) == {"headers": hidden, "note": "<hidden>", "max_tokens": 3}


def test_a_resumed_run_has_each_step_once(grpo, tmp_path):
    options = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "log_completions": True}
    options |= {"eval_strategy": "steps", "eval_steps": 1, "per_device_eval_batch_size": 2}
    given = {"eval_dataset": PROMPTS[:1]}
    grpo(given=given, **options).train()
    unbroken, completions = read_record(tmp_path), strictly(tmp_path / "completions.jsonl")
    for path in [*unbroken.folder.glob("*.jsonl"), tmp_path / "completions.jsonl"]:
        path.write_text(path.read_text() + '{"step":5,"metr')
    assert read_record(tmp_path) == unbroken
    grpo(given=given, **options).train(str(tmp_path / "checkpoint-2"))
    resumed = read_record(tmp_path)
    assert [(s["step"], s["metrics"]["loss"]) for s in resumed.steps] == [
        (s["step"], s["metrics"]["loss"]) for s in unbroken.steps
    ]
    assert [line["step"] for line in strictly(resumed.folder / "evals.jsonl")] == [1, 2, 3, 4]
    assert (resumed.samples, resumed.run["resumed_at"]) == (unbroken.samples, [2])
    assert strictly(tmp_path / "completions.jsonl") == completions
    assert {line["step"] for line in completions if line.get("evaluation")} == {1, 2, 3, 4}


def test_a_new_run_sets_the_old_record_aside(grpo, tmp_path):
    for steps in (1, 2, 3):
        grpo(max_steps=steps, log_completions=True, num_completions_to_print=0).train()
    assert [len(read_record(tmp_path / name).steps) for name in ("record-1", "record-2", "record")] == [1, 2, 3]
    assert [len(strictly(tmp_path / name / "completions.jsonl")) for name in ("record-1", "record-2", ".")] == [
        4,
        8,
        12,
    ]


def test_a_users_own_file_in_the_records_folder_stays(make, tmp_path):
    (mine := tmp_path / "record/notes.txt").parent.mkdir()
    mine.write_text("mine")
    for steps in (1, 2):
        make("DPO", PAIRS, max_steps=steps).train()
    assert mine.read_text() == "mine"
    assert [len(read_record(folder).steps) for folder in sorted(tmp_path.glob("record*"))] == [2, 1]


def test_a_failed_run_says_so(grpo, tmp_path):
    with pytest.raises(InputError):
        grpo(lambda trainer_state, prompts: [1 / (1 - trainer_state.global_step)] * len(prompts)).train()
    record = read_record(tmp_path)
    assert (record.run["status"], len(record.steps)) == ("failed", 1)


def test_a_full_disk_leaves_a_gap_and_training_goes_on(grpo, tmp_path, monkeypatch, caplog):
    trainer, real_open = grpo(log_completions=True), Path.open

    def open_on_a_small_disk(path, mode="r", **options):
        file = real_open(path, mode, **options)
        if mode == "ab" and trainer.state.global_step == 2:
            write = file.write

            def fill(data):
                write(data[:10])
                raise OSError(errno.ENOSPC, "No space left on device")

            file.write = fill
        return file

    monkeypatch.setattr(Path, "open", open_on_a_small_disk)
    assert trainer.train().global_step == 3
    assert len(strictly(tmp_path / "record/steps.jsonl")) == 2 and len(strictly(tmp_path / "completions.jsonl")) == 8
    assert caplog.text.count("No space left on device. Training goes on") == 2


def test_the_reader_refuses_in_one_line_and_is_light(tmp_path):
    with pytest.raises(InputError, match="Give the output_dir of a run"):
        read_record(tmp_path)
    records.write_run(tmp_path, {"format_version": 2})
    with pytest.raises(InputError, match="format version 2"):
        read_record(tmp_path)
    code = "import sys, burnish.runtime.records; assert not {'torch', 'transformers', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_health_warnings_reach_the_terminal_and_the_record(grpo, tmp_path, caplog):
    class Spoil(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            if state.global_step % 3 == 1:  # too few to end the run
                next(model.parameters()).grad.fill_(math.nan)

    grpo(lambda prompts: [1] * len(prompts), given={"callbacks": [Spoil]}, max_steps=10).train()
    found = {line["kind"]: line for line in read_record(tmp_path).warnings if line["kind"]}
    assert found.keys() == {"flat_groups", "cut_off", "nonfinite_gradient"}
    assert all(caplog.text.count(line["message"]) == 1 for line in found.values())


def test_logprobs_from_another_model_are_noticed(grpo, tmp_path):
    def rollout(prompts, trainer):
        ids = [[10 + index, 0] for index in range(len(prompts))]
        return {"prompt_ids": [[5]] * len(ids), "completion_ids": ids, "logprobs": [[-1.0, -1.0]] * len(ids)}

    grpo(given={"rollout_func": rollout}, max_steps=5).train()
    assert [line["kind"] for line in read_record(tmp_path).warnings if line["kind"]] == ["sampler_gap"]


def test_tensorboard_finds_the_metrics(grpo, tmp_path):
    options = {"report_to": "tensorboard", "eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 2}
    trainer = grpo(given={"eval_dataset": PROMPTS[:2]}, max_steps=4, **options)
    trainer.train()
    (folder,) = (tmp_path / "runs").iterdir()
    events = EventAccumulator(str(folder)).Reload()
    for tag, name in [("train/loss", "loss"), ("train/reward", "reward"), ("eval/reward", "eval_reward")]:
        logged = {entry["step"]: entry[name] for entry in trainer.state.log_history if name in entry}
        assert len(logged) > 1 and {event.step: event.value for event in events.Scalars(tag)} == pytest.approx(logged)
    later = trainer.evaluate(metric_key_prefix="test")
    assert read_record(tmp_path).evals[-1]["metrics"]["test_reward"] == pytest.approx(later["test_reward"])


@pytest.mark.parametrize(
    ("options", "shown"), [({}, 4), ({"num_completions_to_print": 3}, 3), ({"log_unique_prompts": True}, 2)]
)
def test_completions_are_printed_at_each_log_as_text(grpo, capsys, options, shown):
    rows = [{"prompt": "[bold]a\r"}, {"prompt": "[bold]b\r"}]
    grpo(rows=rows, log_completions=True, max_steps=2, logging_steps=2, **options).train()
    out = capsys.readouterr().out
    assert f"Step 2: {shown} of 4 completions" in out and "Step 1:" not in out
    assert out.count("[bold]a\\r") + out.count("[bold]b\\r") == out.count(" advantage ") == shown


def test_a_logged_metric_never_mixes_with_a_built_in_one(grpo, caplog):
    def noisy(log_metric, completion_ids):
        for name in ("loss", "entropy", "reward", "rewards/noisy/mean", "rewards/mine"):
            log_metric(name, 1000)
        return first(completion_ids)

    trainer = grpo(noisy, max_steps=1, beta=0.1)
    trainer.train()
    entry = trainer.state.log_history[0]
    mine = {"custom/loss", "custom/entropy", "custom/reward", "custom/rewards/noisy/mean", "rewards/mine"}
    assert {name for name, value in entry.items() if value == 1000} == mine and entry["reward"] < 200
    assert "logged as 'custom/loss'" in caplog.text


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("GRPO", {"num_generations": 2, "max_completion_length": 2, "beta": 0.1, "entropy_coef": 0.1}),
        ("DPPO", {"num_generations": 2, "max_completion_length": 2}),
        ("SDPO", {"num_generations": 2, "max_completion_length": 2, "distillation_weight": 0.5}),
        ("OnlineDPO", {"max_new_tokens": 2}),
        ("PPO", {"response_length": 2}),
    ],
)
def test_every_metric_of_a_method_with_rewards_is_reserved(make, tmp_path, method, options):
    trainer = make(method, PROMPTS, {"reward_funcs": first}, max_steps=1, **options)
    trainer.train()
    record = read_record(tmp_path)
    names = {name for entry in [*trainer.state.log_history, record.steps[0]["metrics"]] for name in entry}
    assert [name for name in names if logged_as(name, ["first"]) == name] == []
    assert record.samples[0]["episodes"][0]["rewards"].keys() == {"first"}
    assert record.run["headline"] in record.steps[0]["metrics"]  # The report takes its absence for a NaN.


def test_a_users_own_completions_file_is_neither_moved_nor_cut(make, tmp_path):
    text = '{"prompt": "a", "completion": "b"}\n{"prompt": "c", "completion": "d"}'
    (data := tmp_path / "completions.jsonl").write_text(text)
    for steps, resume in ((1, False), (2, True), (1, False)):
        make("DPO", PAIRS, max_steps=steps, save_strategy="steps", save_steps=1).train(resume)
        assert data.read_text() == text
