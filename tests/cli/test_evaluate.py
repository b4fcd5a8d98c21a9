"""`burnish eval`: its statistics against literal values and simulation, and whole runs on a tiny model."""

import itertools
import json
import math
import shutil
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
from agents import agent_tokenizer, call, model_for, scripted
from tiny import letter_tokenizer, save_lettered
from transformers import AutoModelForCausalLM

from burnish import Chat, SFTConfig, SFTTrainer
from burnish.cli import main
from burnish.cli.scorecard import Scorecard, estimate, table
from burnish.sequence import Episode, Sequence

REWARDS = """
def even(completion_ids):
    print("noise")
    return [float(ids[0] % 2 == 0) for ids in completion_ids]

def known(answer, trainer_state):
    return [value and value + trainer_state.global_step for value in answer]

def silent(completions):
    return [None] * len(completions)

def broken(completions):
    return 1 / 0

def search() -> str:
    '''Searches.'''
    raise ConnectionError("down")

def look() -> str:
    '''Looks.'''
    return "found"

class Task:
    def reset(self, seed, **_):
        return f"task {seed}"

    def get_reward(self):
        return 3.0
"""


def summary(rewards, weights=(1.0,), threshold=1.0):
    """`rewards` is [prompts, samples] or [prompts, samples, functions]."""
    rewards, sequence = np.atleast_3d(np.array(rewards, dtype=float)), Sequence.from_completion([1], [2, 3])
    card = Scorecard(list("abc")[: len(weights)], np.array(weights), rewards.shape[1], threshold)
    card.add([[Episode(sequence, "stop", each, "") for each in group] for group in rewards], {})
    return card.summary()


@pytest.mark.parametrize(("count", "t"), [(2, 12.7062), (5, 2.7764), (31, 2.0423), (100_001, 1.9600)])
def test_the_interval_is_students(count, t):
    values = np.arange(count, dtype=float)
    low, high = estimate(values.tolist())["interval"]
    assert (high - low) / 2 == pytest.approx(t * values.std(ddof=1) / math.sqrt(count), rel=1e-4)


def test_the_interval_covers_the_mean_when_samples_of_a_prompt_agree():
    random = np.random.default_rng(0)
    runs = [random.random((30, 4)) < random.beta(0.1, 0.1, (30, 1)) for _ in range(150)]
    intervals = [summary(run)["reward"]["interval"] for run in runs]
    assert 0.9 <= np.mean([low <= 0.5 <= high for low, high in intervals]) <= 0.99


def test_pass_at_k_is_the_share_of_subsets_with_a_pass():
    rewards = [[1, 0, 0, 0.9, 2, 0], [0] * 6, [0, 0, 0, 0, 0, 1]]
    found = summary(rewards)["pass_at"]
    assert list(found) == ["1", "2", "4", "6"]
    for k, value in found.items():
        subsets = [max(subset) >= 1 for group in rewards for subset in itertools.combinations(group, int(k))]
        assert value["mean"] == pytest.approx(np.mean(subsets))
    assert summary([[[1, 1, 1]]], weights=(0.7, 0.2, 0.1))["pass_at"]["1"]["mean"] == 1


def test_what_no_function_scored_is_counted_and_left_out():
    found = summary([[1, math.nan], [math.nan, math.nan], [0, 0]])
    assert (found["reward"]["mean"], found["reward"]["num_prompts"], found["num_unscored"]) == (0.5, 2, 3)
    assert found["pass_at"]["1"]["mean"] == 0.25
    nothing = summary([[math.nan]])
    assert (nothing["reward"]["mean"], nothing["pass_at"]) == (None, {})
    assert "No function scored 1 of the samples" in table(nothing)[-1]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_lettered(tmp_path_factory.mktemp("model"))


@pytest.fixture
def evaluate(model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "scoring", raising=False)
    Path("scoring.py").write_text(REWARDS)
    rows = [{"prompt": [{"role": "user", "content": f"{n}?"}], "answer": n or None} for n in range(5)]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def run(flags, status=0, data="--dataset_name rows.jsonl --reward_funcs scoring.py:even"):
        common = f"--model_name_or_path {model} --max_completion_length 4 --num_generations 4 --no_bf16 {data}"
        assert main(["eval", *common.split(), *flags.split()]) == status
        out, err = capsys.readouterr()
        return err if status else json.loads(out) if "--json" in flags else out

    return run


def test_the_summary_is_that_of_the_samples_whatever_the_batch_size(evaluate):
    flags = "--json --reward_funcs scoring.py:even scoring.py:known --reward_weights 2 1 --pass_threshold 4"
    found = evaluate(f"{flags} --samples_file samples.jsonl")
    lines = list(map(json.loads, Path("samples.jsonl").read_text().splitlines()))
    assert [line["row"] for line in lines] == sorted(list(range(5)) * 4)
    assert all(line["reward"] == 2 * line["rewards"]["even"] + line["row"] for line in lines)
    assert found["reward"]["mean"] == pytest.approx(np.mean([line["reward"] for line in lines]))
    assert found["pass_at"]["1"]["mean"] == pytest.approx(np.mean([line["reward"] >= 4 for line in lines]))
    assert found["cut_off"] == np.mean([line["ending"] == "length" for line in lines])
    assert (found["rewards"]["known"]["mean"], found["rewards"]["known"]["num_prompts"]) == (2.5, 4)
    assert evaluate(f"{flags} --generation_batch_size 8") == found
    assert "exists already" in evaluate("--samples_file samples.jsonl", status=2)


def test_an_adapter_is_scored_with_its_own_weights(evaluate, model):
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, target_modules="all-linear")
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model), config).save_pretrained("adapter")
    assert main(["merge", "--model_name_or_path", "adapter", "--output_dir", "merged"]) == 0
    for name in (model, "adapter", "merged"):
        evaluate(
            f"--model_name_or_path {name} --temperature 0 --num_generations 1 --samples_file {Path(name).name}.txt"
        )
    base, adapter, merged = (Path(f"{name}.txt").read_text() for name in (Path(model).name, "adapter", "merged"))
    assert base != adapter == merged


def test_a_training_runs_config_file_serves(evaluate, caplog):
    Path("run.yaml").write_text("learning_rate: 1e-5\nuse_peft: true\ntop_k: 5\n")
    lines = evaluate("--config run.yaml --max_prompts 3 --dataset_streaming").splitlines()
    assert lines[0] == "Prompts: 3. Samples of each: 4."
    assert [line.split()[0] for line in lines[3:10]] == [
        "reward",
        "even",
        "pass@1",
        "pass@2",
        "pass@4",
        "cut",
        "tokens",
    ]
    assert "burnish eval does not use learning_rate, use_peft." in caplog.text


def test_a_runs_held_out_rows_are_scored_unless_a_flag_names_others(evaluate):
    Path("held.jsonl").write_text('{"prompt": "a"}')
    Path("run.yaml").write_text("dataset_name: rows.jsonl\neval_dataset_name: held.jsonl\n")
    assert evaluate("--json --config run.yaml", data="--reward_funcs scoring.py:even")["num_prompts"] == 1
    assert evaluate("--json --config run.yaml")["num_prompts"] == 5


def test_an_environment_can_set_the_tasks_and_the_reward(evaluate):
    found = evaluate("--json --max_prompts 2", data="--environment_factory scoring.py:Task")
    assert found["rewards"] == {"Task": {"mean": 3.0, "interval": None, "num_prompts": 2}}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--reward_funcs none", "--reward_funcs is missing"),
        ("--reward_funcs scoring.py:broken --samples_file kept.jsonl", "ZeroDivisionError"),
        ("--reward_funcs scoring.py:silent", "None of the 20 samples was scored: silent returned None"),
        ("--num_generations 0", "num_generations=0 is not valid"),
        ("--top_p 2", "top_p=2.0 is not valid"),
        ("--max_turns 0", "max_turns=0 is not valid"),
        ("--use_vllm", "Leave --use_vllm out"),
        ("--learning_rate 1", "Unknown option --learning_rate"),
        ("--dataset_test_split test", "test"),
    ],
)
def test_a_fault_gets_one_message(evaluate, flags, message):
    assert message in evaluate(flags, status=2).splitlines()[-1]
    assert not Path("kept.jsonl").exists()


def test_only_an_option_that_was_set_is_said_to_have_no_effect(evaluate, caplog):
    evaluate("--max_prompts 1")
    assert "has no effect" not in caplog.text
    evaluate("--max_prompts 1 --vllm_structured_outputs_regex a")
    assert "vllm_structured_outputs_regex='a' has no effect" in caplog.text


@pytest.mark.parametrize("flags", ["", "--temperature 0", "--top_p 0.9 --repetition_penalty 1.1"])
def test_a_model_with_nan_logits_is_not_scored(evaluate, model, flags):
    ruined = AutoModelForCausalLM.from_pretrained(model)
    ruined.model.norm.weight.data.fill_(math.nan)
    ruined.save_pretrained(shutil.copytree(model, "ruined"))
    assert "logits are not finite" in evaluate(f"--model_name_or_path ruined {flags}", status=2)


def test_tools_that_never_answer_are_an_error(evaluate):
    tokenizer = agent_tokenizer()
    model_for(tokenizer).save_pretrained("agent")
    tokenizer.save_pretrained("agent")
    flags = "--model_name_or_path agent --max_completion_length 200 --tools scoring.py:search scoring.py:look"
    with scripted(Chat.load("agent"), call("search"), "So"):
        assert "All 20 calls that reached a tool raised or timed out" in evaluate(flags, status=2)
    with scripted(Chat.load("agent"), call("search"), call("look"), "So"):
        assert evaluate(f"{flags} --json")["metrics"]["tools/exception_frequency"] == 0.5


def test_a_file_that_appears_while_the_model_loads_is_not_replaced(evaluate):
    Path("late.py").write_text("import pathlib\npathlib.Path('late.jsonl').write_text('mine')\nzero = lambda: []")
    assert "Cannot write" in evaluate("--reward_funcs late.py:zero --samples_file late.jsonl", status=2)
    assert Path("late.jsonl").read_text() == "mine"


CHATS = [
    {"messages": [{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": "ab" * (1 + n * n % 7)}]}
    for n in range(6)
]


@pytest.fixture
def measure(evaluate, model, capsys):
    """Runs the command without rewards, beside an adapter of the model."""
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, CHATS)))
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, target_modules="all-linear")
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model), config).save_pretrained("adapter")

    def run(flags, status=0):
        assert main(f"eval --model_name_or_path {model} --dataset_name chats.jsonl --no_bf16 {flags}".split()) == status
        out, err = capsys.readouterr()
        return err if status else json.loads(out) if "--json" in flags else out

    return run


@pytest.mark.parametrize("options", [{}, {"assistant_only_loss": True}, {"max_length": 25}])
def test_without_rewards_the_loss_is_the_trainers(measure, model, options):
    found = measure("--json " + " ".join(f"--{name} {value}" for name, value in options.items()))
    expected = SFTTrainer(model, SFTConfig("out", bf16=False, **options), eval_dataset=CHATS).evaluate()
    assert found["loss"]["mean"] == pytest.approx(expected["eval_loss"], rel=1e-5)
    assert found["mean_token_accuracy"]["mean"] == pytest.approx(expected["eval_mean_token_accuracy"])
    assert "base" not in found


def test_an_adapters_loss_stands_beside_its_bases(measure, model):
    alone, found = measure("--json"), measure("--json --model_name_or_path adapter")
    assert found["base"] == alone
    assert abs(gain := found["loss"]["mean"] - alone["loss"]["mean"]) > 0.01
    assert found["change"]["mean"] == pytest.approx(gain)
    lines = measure("--model_name_or_path adapter").splitlines()
    assert lines[2].split()[-1] == "base"
    assert [lines[3].split()[at] for at in (1, -1)] == [f"{each['loss']['mean']:.3f}" for each in (found, alone)]
    assert "base" not in measure("--json --model_name_or_path adapter --no_score_base")


def test_the_base_is_sampled_as_it_would_be_alone(evaluate, measure, model):
    flags = "--json --environment_factory scoring.py:Task --reward_funcs scoring.py:even"
    found = evaluate(f"{flags} --model_name_or_path adapter --samples_file samples.jsonl")
    assert found["base"] == evaluate(flags)
    assert found["change"]["mean"] == pytest.approx(found["reward"]["mean"] - found["base"]["reward"]["mean"])
    assert len(Path("samples.jsonl").read_text().splitlines()) == 20
    assert evaluate(f"{flags} --base_model_name_or_path {model}")["change"]["mean"] == 0


def test_a_base_with_other_tokens_is_refused_or_left_out(measure, caplog):
    other = save_lettered("other", end_id=5)
    assert "has other tokens than the model" in measure(f"--base_model_name_or_path {other}", status=2)
    letter_tokenizer(end_id=5).save_pretrained("adapter")
    assert "base" not in measure("--json --model_name_or_path adapter")
    assert "base cannot be scored" in caplog.text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--temperature 0", "--temperature is for scoring samples, but --reward_funcs is missing"),
        ("--dataset_name rows.jsonl", "no answers to measure a loss on, and --reward_funcs is missing"),
        ("--reward_funcs scoring.py:even --assistant_only_loss", "--assistant_only_loss is for the loss"),
        ("--no_score_base --base_model_name_or_path adapter", "Leave one out"),
    ],
)
def test_flags_and_rows_of_the_other_kind_of_score_are_refused(measure, flags, message):
    Path("rows.jsonl").write_text('{"prompt": "a"}')
    assert message in measure(flags, status=2).splitlines()[-1]


def test_training_on_from_an_adapter_saves_an_adapter(measure, caplog):
    flags = "--model_name_or_path adapter --dataset_name chats.jsonl --max_steps 1 --no_bf16 --output_dir more"
    assert main(["sft", *flags.split()]) == 0
    assert caplog.messages[-1] == "Saved the adapter to more"
