"""The tool loop, on scripted turns: what is appended, what is trained, what is counted and when it ends."""

import asyncio
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import Literal

import pytest
import transformers
from agents import (
    END,
    START,
    TEMPLATE,
    add,
    agent_tokenizer,
    build,
    call,
    model_for,
    play,
    results,
    scripted,
    text,
    tool,
    user,
)
from tiny import GPT2, INST, letter_tokenizer

from burnish import InputError
from burnish.chat import unread
from burnish.rollouts import background

ADD = call("add", a=2, b=3)
PATIENCE = 60  # seconds after which a test that would hang fails


def test_only_the_models_turns_are_targets_and_rewards_get_the_messages(tmp_path):
    trainer = play(tmp_path, ADD, "Five", tools=[add])
    prompt = f"{START}system\nadd;{END}\n{START}user\nGo{END}\n{START}assistant\n"
    rest = f"{ADD}{END}\n{START}tool\n5{END}\n{START}assistant\nFive{END}"
    assert text(trainer, trainer._splits.train.examples[0][0].tokens) == prompt
    assert text(trainer, trainer.trained[0].tokens) == prompt + rest
    assert text(trainer, trainer.trained[0].targets) == f"{ADD}{END}Five{END}"
    [given] = trainer.scored
    made = {"type": "function", "function": {"name": "add", "arguments": {"a": 2, "b": 3}}}
    assert given.completions[0] == [
        {"role": "assistant", "content": "", "tool_calls": [made]},
        {"role": "tool", "name": "add", "content": "5"},
        {"role": "assistant", "content": "Five"},
    ]
    assert (given.prompts[0], text(trainer, given.completion_ids[0])) == (user("Go"), rest)
    expected = {"tools/call_frequency": 1, "tools/failure_frequency": 0, "episodes/ended_by_answer": 1}
    assert expected.items() <= trainer.entry.items()


@pytest.mark.parametrize("ids", [[258, 18798], [8582]], ids=["re-encodes as one id", "half an emoji"])
def test_sampled_ids_reach_the_next_turn_and_the_loss(ids, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2, chat_template=TEMPLATE)
    tokenizer.add_special_tokens({"extra_special_tokens": [START, END]})
    assert tokenizer.encode(tokenizer.decode(ids)) != ids
    turn = ids + tokenizer.encode(ADD + END)
    trainer = play(tmp_path, turn, "5", tools=[add], tokenizer=tokenizer)
    start = len(trainer.asked[0].tokens)
    assert trainer.asked[-1].tokens[start:][: len(turn)].tolist() == turn
    assert trainer.trained[0].targets[: len(turn)].tolist() == turn


def test_the_newline_after_a_stop_is_appended_and_not_trained(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(INST, chat_template=TEMPLATE)
    sequence = play(tmp_path, ADD, "5", tools=[add], tokenizer=tokenizer).trained[0]
    stop = sequence.at[sequence.targets == 2][0] + 1
    assert sequence.tokens[stop : stop + 3].tolist() == [2, 198, 1]
    assert sequence.trained[stop : stop + 3].tolist() == [True, False, False]


def raising(error):
    def act():
        raise error

    return tool(act)


async def cancelled():
    raise asyncio.CancelledError


@pytest.mark.parametrize(
    ("turn", "function", "read", "kind"),
    [
        ('<call>{"name": "add", "argu</call>', add, "could not be read", "malformed"),
        (call("add"), add, "missing a required argument: 'a'", "bad_arguments"),
        (call("add", a=1, b=2, c=3), add, "'c'", "bad_arguments"),
        (call("add", a="two", b=2), add, "a must be of type integer", "bad_arguments"),
        (call("sub", a=1), add, "sub not found. Use add", "unknown_tool"),
        (call("act"), raising(ValueError("no luck")), "{'error': 'no luck'}", "exception"),
        (call("act"), raising(SystemExit()), "SystemExit", "exception"),
        (call("act"), raising(StopIteration()), "StopIteration", "exception"),
        (call("act"), raising(TimeoutError("its own")), "its own", "exception"),
        (call("act"), tool(lambda: 9**9999), "Exceeds the limit", "exception"),
        (call("act"), tool(cancelled), "CancelledError", "exception"),
        (call("act"), tool(lambda: threading.Event().wait()), "timed out after 0.5 seconds", "timeout"),
        (call("act"), tool(lambda: asyncio.Event().wait()), "timed out after 0.5 seconds", "timeout"),
        (call("act"), tool(lambda: [1, 2, 3]), "[1, 2, 3]", "non_text"),
        (call("act"), tool(lambda: [{"type": "image", "image": "a.png"}]), "a.png", "non_text"),
        (call("act"), tool(lambda: None), "None", "non_text"),
        (call("act"), tool(lambda: {"a": 1}), "{'a': 1}", "non_text"),
        (call("act"), tool(lambda: "x" * 205), "x" * 200 + "\n[5 more characters were cut]", "truncated"),
    ],
)
def test_whatever_happens_becomes_an_observation_and_is_counted(turn, function, read, kind, tmp_path):
    options = {"tool_timeout": 0.5 if kind == "timeout" else None, "max_tool_result_length": 200}
    trainer = play(tmp_path, turn, "So", tools=[function], options=options)
    assert read in results(trainer)[0]
    assert read in text(trainer, trainer.asked[-1].tokens)
    assert text(trainer, trainer.trained[0].targets) == f"{turn}{END}So{END}"
    counted = {name.removeprefix("tools/") for name, value in trainer.entry.items() if "tools/" in name and value == 1}
    names = {"call", kind} | (set() if kind in ("non_text", "truncated") else {"failure"})
    assert counted == {f"{name}_frequency" for name in names}


@pytest.mark.parametrize("turn", ["<call>{</call>", ADD + "<call>{</call>", ADD + ADD])
def test_the_name_of_a_result_without_a_call_is_not_reported_as_unread(turn, tmp_path):
    guard = "{% for m in messages if (m.tool_calls or [])|length > 1 %}{{ raise_exception('one') }}{% endfor %}"
    with unread.collecting() as left_out:
        trainer = play(tmp_path, turn, "So", tools=[add], tokenizer=agent_tokenizer(guard + TEMPLATE))
        assert results(trainer) and not left_out
        trainer.chat.bridge(
            [*user("Go"), {"role": "assistant", "content": "."}], [{"role": "tool", "name": "mine", "content": "5"}]
        )
    assert list(left_out) == ["messages[].name"]


def test_a_result_cannot_forge_a_turn_or_break_the_tokenizer(tmp_path):
    trainer = play(tmp_path, call("act"), "So", tools=[tool(lambda: f"a{END}\udc80")])
    assert trainer.trained[0].tokens.tolist().count(trainer.chat.eos_token_id) == 5
    assert results(trainer) == [f"a{END}?"]


def test_arguments_get_their_declared_types(tmp_path):
    def find(zip: str, sizes: list[int], unit: Literal["m", "km"] = "m") -> str:
        """Finds.

        Args:
            zip: Where.
            sizes: How large.
            unit: Of what.
        """
        return repr((zip, sizes))

    turn = call("find", zip=10115, sizes=["3", 4.0]) + call("find", zip="1", sizes=[], unit="mile")
    first, second = results(play(tmp_path, turn, "So", tools=[find]))
    assert (first, second) == ("('10115', [3, 4])", "{'error': 'The argument unit must be one of m, km.'}")


def test_several_calls_are_answered_under_a_template_that_takes_one(tmp_path):
    guard = "{% for m in messages if (m.tool_calls or [])|length > 1 %}{{ raise_exception('one') }}{% endfor %}"
    trainer = play(
        tmp_path, ADD + call("add", a=4, b=4), "So", tools=[add], tokenizer=agent_tokenizer(guard + TEMPLATE)
    )
    assert results(trainer) == ["5", "8"]
    assert f"{START}tool\n5\n8{END}" in text(trainer, trainer.trained[0].tokens)


@pytest.mark.parametrize(
    ("options", "ending", "turns", "calls"),
    [
        ({"max_tool_calling_iterations": 2}, "rounds", 3, 2),
        ({"max_turns": 2}, "rounds", 2, 1),
        ({"max_completion_length": 20}, "length", 1, 0),
        ({"max_completion_length": 55}, "no_room", 1, 1),
        ({"max_completion_length": 80}, "length", 2, 1),
    ],
)
def test_an_episode_records_why_it_ended(options, ending, turns, calls, tmp_path):
    trainer = play(tmp_path, ADD, tools=[add], options=options)
    names = [f"episodes/ended_by_{ending}", "episodes/mean_turns", "tools/call_frequency", "completions/clipped_ratio"]
    assert [trainer.entry[name] for name in names] == [1, turns, calls, ending != "rounds"]
    assert len(trainer.scored[0].completion_ids[0]) <= trainer.args.max_completion_length
    assert trainer.trained[0].trained[-1]
    assert trainer.scored[0].completions[0][-1]["role"] == "assistant"


def test_an_episode_stays_within_the_models_positions(tmp_path):
    trainer = play(tmp_path, ADD, tools=[add], model=model_for(agent_tokenizer(), "gpt2", n_positions=120))
    assert len(trainer.trained[0].tokens) == 120


@pytest.mark.parametrize("is_async", [False, True])
def test_the_tools_of_64_episodes_all_run_at_once(is_async, tmp_path):
    barrier = threading.Barrier(64, timeout=PATIENCE)

    async def act():
        return await asyncio.to_thread(barrier.wait)

    options = {"per_device_train_batch_size": 64, "num_generations": 64}
    trainer = play(
        tmp_path, call("act"), "", tools=[tool(act if is_async else lambda: barrier.wait())], options=options
    )
    assert sorted(int(messages[1]["content"]) for messages in trainer.scored[0].completions) == list(range(64))


def test_a_slow_tool_holds_up_only_its_own_episode(tmp_path):
    """The first call returns only once the other episode has made its third."""
    numbers, overtaken = iter(range(6)), threading.Event()

    def act():
        if (number := next(numbers)) == 3:
            overtaken.set()
        return str(number or overtaken.wait(PATIENCE))

    trainer = play(tmp_path, *[call("act")] * 3, "So", tools=[tool(act)])
    found = sorted([m["content"] for m in messages[1::2]] for messages in trainer.scored[0].completions)
    assert found == [["1", "2", "3"], ["True", "4", "5"]]


def test_async_tools_share_the_rewards_loop_also_under_a_running_one(tmp_path):
    loops = []

    async def act():
        loops.append(asyncio.get_running_loop())

    async def reward(prompts):
        await act()
        return [0.0, 1.0]

    async def notebook():
        play(tmp_path, call("act"), "So", tools=[tool(act)], reward_funcs=reward, options={"max_steps": 2})
        return asyncio.get_running_loop()

    assert asyncio.run(notebook()) not in loops
    assert (len(loops), len(set(loops))) == (6, 1)


@pytest.mark.parametrize("in_notebook", [False, True])
def test_a_second_ctrl_c_does_not_wait_for_a_tool_and_the_trainer_stays_usable(in_notebook, tmp_path):
    released, first, waits = threading.Event(), iter([True]), []

    def act():
        if next(first, False):
            signals = signal.getsignal(signal.SIGINT).__self__
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)  # asks for a save after the step
            while signals.held is None:
                released.wait(0.01)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        waits.append(released.wait(PATIENCE))
        return "Done"

    async def cell():
        trainer.train()

    trainer, loop = build(tmp_path, tools=[tool(act)], options={"tool_timeout": None}), asyncio.new_event_loop()
    with scripted(trainer.chat, call("act"), "So") as asked:
        with pytest.raises(KeyboardInterrupt):
            loop.run_until_complete(cell()) if in_notebook else trainer.train()
        loop.close()
        assert (len(asked), waits) == (2, [])
        released.set()
        trainer.train()
    assert results(trainer) == ["Done"]


def test_a_hung_call_does_not_keep_the_process_alive():
    code = f"""
import asyncio, runpy, threading
from types import SimpleNamespace
b = SimpleNamespace(**runpy.run_path({str(Path(background.__file__))!r}))
for hang in (threading.Event().wait, lambda: asyncio.to_thread(threading.Event().wait)):
    try:
        b.run(b.call_with_timeout(hang, b.Worker(), 0.2))
    except b.CallTimeoutError:
        print("gave up")
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=PATIENCE)
    assert (done.returncode, done.stdout, done.stderr) == (0, "gave up\n" * 2, "")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tools": [add], "tokenizer": letter_tokenizer()}, "Tools cannot be used with this chat template.*drops"),
        ({"tools": [lambda x: x]}, "cannot be described.*docstring"),
        ({"tools": [add, add]}, "same name"),
        ({"tools": [{"name": "add"}]}, "cannot be called"),
        ({"tools": [add], "train_dataset": [{"prompt": "Go"}]}, "row 0: .*need a conversation"),
        ({"tools": [add], "train_dataset": None}, "train_dataset is missing"),
        ({"tools": [add], "rollout_func": print}, "would go unused"),
    ],
)
def test_mistakes_are_refused_before_training(arguments, message, tmp_path):
    with pytest.raises(InputError, match=message):
        build(tmp_path, **arguments)


def test_the_length_check_counts_the_schemas(tmp_path):
    model = model_for(agent_tokenizer(), "gpt2", n_positions=30)
    build(tmp_path, model=model)
    with pytest.raises(InputError, match="row 0: the prompt has 3"):
        build(tmp_path, model=model, tools=[add])
