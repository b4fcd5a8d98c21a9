"""Environments as TRL has them, and those that answer the assistant."""

import copy
import itertools
import json
import sqlite3
import sys
import threading
import time

import numpy as np
import pytest
from agents import END, START, add, agent_tokenizer, build, call, model_for, play, results, text, user
from plain import plain_logprobs
from tiny import letter_tokenizer

from burnish import Chat, InputError, responder
from burnish.cli import main


class Counter:
    def __init__(self):
        self.database = sqlite3.connect(":memory:")  # refuses any other thread

    def reset(self, **row):
        self.row, self.count = copy.deepcopy(row), 0
        row["prompt"][0]["content"] = "spoilt"
        return " on"

    def bump(self, by: int) -> int:
        """Counts.

        Args:
            by: How far.
        """
        self.count += self.database.execute("select ?", [by]).fetchone()[0]
        return self.count

    @property
    def trap(self):
        raise AssertionError

    def _secret(self):
        raise AssertionError

    def get_reward(self):
        return self.count


class Game:
    def reset(self, seed):
        self.seed, self.heard = seed, []
        return f"Task {seed}"

    @responder
    async def reply(self, messages):
        self.heard.append(messages.pop()["content"])
        return "Again" if len(self.heard) < 3 else None

    async def get_reward(self):
        return {"reward": len(self.heard), "feedback": f"Heard {len(self.heard)}"}


def test_public_methods_are_tools_and_the_users_rows_never_change(tmp_path):
    rows = [{"prompt": user("Go"), "level": 3}]
    before, turn, options = copy.deepcopy(rows), call("bump", by=2), {"max_steps": 2}
    trainer = play(
        tmp_path, turn, turn, "So", environment_factory=Counter, tools=[add], train_dataset=rows, options=options
    )
    assert rows == before
    assert {text(trainer, sequence.tokens[: sequence.at[0] + 1]) for sequence in trainer.trained} == {
        f"{START}system\nadd;bump;{END}\n{START}user\nGo on{END}\n{START}assistant\n"
    }
    first, second = trainer.scored
    assert first.prompts == second.prompts == [user("Go on")] * 2
    assert first.environments == second.environments
    assert first.environments[0] is not first.environments[1]
    assert first.environments[0].row == before[0]
    assert [entry["rewards/Counter/mean"] for entry in trainer.state.log_history[:2]] == [4, 4]
    assert trainer.entry["reward"] == 4.5


def test_only_declared_tools_can_be_called(tmp_path):
    names = ["reset", "get_reward", "_secret", "trap", "__init__", "database"]
    trainer = play(
        tmp_path, "".join(map(call, names)), "So", environment_factory=Counter, options={"max_completion_length": 999}
    )
    assert results(trainer) == [str({"error": f"Tool {name} not found. Use bump."}) for name in names]


def test_rows_choose_among_factories(tmp_path):
    rows = [{"prompt": user("Go"), "environment": name} for name in ("count", "game")]
    arguments = {"environment_factory": {"count": Counter, "game": Game}, "options": {"per_device_train_batch_size": 4}}
    trainer = play(tmp_path, "So", train_dataset=rows, **arguments)
    assert (trainer.entry["rewards/Counter/mean"], trainer.entry["rewards/Game/mean"]) == (0, 3)
    assert [
        "bump" in text(trainer, example[0].tokens)
        for example in map(trainer._splits.train.examples.__getitem__, (0, 1))
    ] == [
        1,
        0,
    ]
    with pytest.raises(InputError, match=r"row 2: 'environment' is 'chess'.*count, game"):
        build(tmp_path, train_dataset=[*rows, {"prompt": user("Go"), "environment": "chess"}], **arguments)


def test_a_game_needs_no_dataset_no_reward_function_and_no_template_for_tools(tmp_path):
    options = {"per_device_train_batch_size": 4, "max_steps": 2, "log_completions": True}
    given = {"train_dataset": None, "reward_funcs": None, "tokenizer": letter_tokenizer()}
    trainer = play(tmp_path, "a", "b", "c", environment_factory=Game, options=options, **given)
    sequence = trainer.trained[0]
    assert text(trainer, sequence.targets) == f"a{END}b{END}c{END}"
    assert text(trainer, sequence.tokens).count(f"{END}\n{START}user\nAgain{END}\n{START}assistant\n") == 2
    assert (trainer.entry["episodes/ended_by_environment"], trainer.entry["reward"]) == (1, 3)
    lines = list(map(json.loads, (tmp_path / "out/completions.jsonl").read_text().splitlines()))
    tasks = [line["prompt"][0]["content"] for line in lines]
    assert tasks[::2] == tasks[1::2]
    assert len(set(tasks)) == 4
    assert lines[0]["feedback"] == "Heard 3"


def test_the_environment_sees_the_last_turn_and_a_rows_own_seed(tmp_path):
    rows = [{"prompt": user("Go"), "seed": 7}]
    trainer = play(tmp_path, "a", "b", environment_factory=Game, train_dataset=rows, options={"max_turns": 2})
    game = trainer.scored[0].environments[0]
    assert (game.seed, game.heard, trainer.entry["episodes/ended_by_rounds"]) == (7, ["a", "b"], 1)
    assert [message["content"] for message in trainer.scored[0].completions[0]] == ["a", "Again", "b"]


def test_a_group_with_different_tasks_is_pointed_out(tmp_path, caplog):
    numbers = itertools.count()
    play(tmp_path, "a", environment_factory=type("Random", (), {"reset": lambda self: str(next(numbers))}))
    assert "parameter named seed" in caplog.text


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_real_samples_have_the_models_logprobs_and_do_not_depend_on_timing(architecture, tmp_path):
    def run(delays):
        class Slow(Game):
            @responder
            def reply(self, messages):
                time.sleep(next(delays))
                return "On"

        tokenizer = letter_tokenizer()
        chat = Chat(tokenizer)
        chat.stop_tokens |= set(range(3, 40))  # so that a random model ends its turns
        options = {"per_device_train_batch_size": 4, "max_turns": 3, "learning_rate": 0.0}
        model = model_for(tokenizer, architecture)
        trainer = build(
            tmp_path, options=options, environment_factory=Slow, model=model, processing_class=chat, train_dataset=None
        )
        trainer.train()
        return trainer

    trainer = run(itertools.repeat(0))
    assert trainer.state.log_history[0]["episodes/mean_turns"] == 3
    assert len({sequence.targets.tobytes() for sequence in trainer.trained}) == 4
    for sequence, again in zip(trainer.trained, run(itertools.cycle([0.05, 0, 0.02])).trained, strict=True):
        assert sequence.tokens.tolist() == again.tokens.tolist()
        plain = plain_logprobs(trainer.model, sequence).detach()
        np.testing.assert_allclose(sequence.columns["sampler_logprobs"], plain, atol=3e-4)


def test_an_instance_whose_call_timed_out_is_not_reused_and_cannot_hang_the_run(tmp_path, caplog):
    hangs = iter([True])

    class Locked:
        def reset(self):
            self.lock, self.hung = threading.Lock(), False

        def act(self):
            """Acts."""
            with self.lock:
                if next(hangs, False):
                    self.hung = True
                    threading.Event().wait()

        def get_reward(self):
            with self.lock:
                return 1.0

    trainer = play(
        tmp_path, call("act"), "So", environment_factory=Locked, options={"tool_timeout": 0.5, "max_steps": 2}
    )
    first, second = (given.environments for given in trainer.scored)
    assert sorted((each.hung, each in second) for each in first) == [(False, True), (True, False)]
    assert [entry["tools/timeout_frequency"] for entry in trainer.state.log_history[:2]] == [0.5, 0]
    assert "get_reward failed after a tool" in caplog.text


def test_resets_run_at_once(tmp_path):
    barrier = threading.Barrier(2, timeout=60)
    trainer = play(tmp_path, "a", environment_factory=type("Slow", (), {"reset": lambda self: str(barrier.wait())}))
    assert sorted(prompt[0]["content"] for prompt in trainer.scored[0].prompts) == ["Go0", "Go1"]


def environment(**methods):
    return {"environment_factory": type("Mine", (), {"reset": lambda self: None} | methods)}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"environment_factory": dict}, "has no reset"),
        ({"environment_factory": Game()}, "Give a class"),
        ({"environment_factory": lambda game=Game(): game}, "same object twice"),  # noqa: B008
        ({"environment_factory": Game, "train_dataset": None, "options": {"max_steps": -1}}, "Set max_steps"),
        (environment(reset=lambda self, level: None), "Mine.reset requires 'level'"),
        (environment(close=lambda self: None), "close cannot be described.*underscore"),
        (environment() | {"train_dataset": None}, "row 0: the prompt is empty"),
        (environment() | {"reward_funcs": None}, "reward_funcs is missing"),
        (environment(reset=lambda self: 1 / 0), r"row 0: Mine.reset raised ZeroDivisionError.*test_environments.py"),
        (environment(reset=lambda self: ("a", {})), r"Mine.reset returned \('a', \{\}\)"),
        (environment(get_reward=lambda self: "1"), "Mine.get_reward returned '1'"),
        (environment(say=responder(lambda self, messages: 3)), "Mine.say returned 3"),
        (
            environment(reset=lambda self: threading.Event().wait()) | {"options": {"environment_timeout": 0.5}},
            "reset took over 0.5 seconds",
        ),
    ],
)
def test_a_broken_environment_is_named(arguments, message, tmp_path):
    with pytest.raises(InputError, match=message):
        play(tmp_path, "a", **arguments)


def test_the_command_line_takes_tools_and_an_environment(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    tokenizer = agent_tokenizer()
    tokenizer.save_pretrained("model")
    model_for(tokenizer).save_pretrained("model")
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": user("Go")}))
    (tmp_path / "my_agent.py").write_text(
        "from agents import add\nclass Task:\n def reset(self): return 'Go'\n def get_reward(self): return 1"
    )
    flags = ["--model_name_or_path", "model", "--tools", "my_agent.py:add"]
    assert main(["inspect", *flags, "--dataset_name", "rows.jsonl", "--json"]) == 0
    assert "system\nadd;" in tokenizer.decode(json.loads(capsys.readouterr().out)["tokens"])
    flags += ["--environment_factory", "my_agent.py:Task", "--max_steps", "1", "--max_completion_length", "4"]
    assert main(["grpo", *flags, "--output_dir", "out", "--log_completions"]) == 0
    line = json.loads((tmp_path / "out/completions.jsonl").read_text().splitlines()[0])
    assert (line["prompt"], line["rewards"]) == (user("Go"), {"Task": 1})
