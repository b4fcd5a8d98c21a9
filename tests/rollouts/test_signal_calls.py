"""Tools and environments that use signals work as they do on TRL's one thread."""

import asyncio
import multiprocessing
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from signal import alarm
from signal import signal as set_handler

import pytest
from agents import build, call, play, results, scripted, tool

from burnish.runtime import logs

ACT = call("act")
PATIENCE = 60  # seconds after which a test that would hang fails


@pytest.fixture(autouse=True)
def restored(monkeypatch):
    monkeypatch.setattr(logs, "_said", set())
    handler = signal.signal(signal.SIGALRM, give_up)
    yield
    signal.alarm(0)
    signal.signal(signal.SIGALRM, handler)


def give_up(*_):
    raise TimeoutError("too slow")


def where():
    return "main" if threading.current_thread() is threading.main_thread() else "elsewhere"


def slow():
    signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    time.sleep(PATIENCE)


def catching():
    try:
        slow()
    except BaseException as error:
        return f"Failed: {error}"


def imported_handler():
    set_handler(signal.SIGALRM, give_up)
    return where()


def imported_timer():
    alarm(0)
    return where()


def with_its_own_loop():
    signal.alarm(0)
    return asyncio.run(asyncio.sleep(0, where()))


def exiting():
    signal.alarm(0)
    sys.exit("gone")


def in_setting(setting, work):
    async def cell():
        return work()

    if setting != "notebook":
        return work()
    with asyncio.Runner() as runner:
        return runner.get_loop().run_until_complete(cell())


def options_of(setting, **options):
    return options | ({"max_staleness": 1} if setting == "ahead" else {})


def all_results(trainer):
    return {m["content"] for given in trainer.scored for ms in given.completions for m in ms if m["role"] == "tool"}


@pytest.mark.parametrize(
    ("function", "setting", "expected"),
    [
        *[(slow, setting, "{'error': 'too slow'}") for setting in ("script", "notebook", "ahead")],
        (catching, "script", "Failed: too slow"),
        (imported_handler, "script", "main"),
        (imported_timer, "script", "main"),
        (with_its_own_loop, "script", "main"),
        (exiting, "script", "{'error': 'gone'}"),
    ],
)
def test_a_tool_that_uses_signals_moves_and_the_others_do_not(function, setting, expected, tmp_path, caplog):
    tools, options = [tool(function), tool(lambda: where(), "other")], options_of(setting, max_steps=2)
    trainer = in_setting(setting, lambda: play(tmp_path, ACT + call("other"), "So", tools=tools, options=options))
    assert all_results(trainer) == {expected, "elsewhere"}
    assert caplog.text.count("uses signals") == 1


def test_a_tool_is_not_moved_for_its_child_process(tmp_path, caplog):
    def act():
        (child := multiprocessing.get_context("fork").Process(target=imported_handler)).start()
        child.join()
        return f"{child.exitcode} {where()}"

    assert all_results(play(tmp_path, ACT, "So", tools=[tool(act)])) == {"0 elsewhere"}
    assert "uses signals" not in caplog.text


@pytest.mark.parametrize("setting", ["script", "ahead"])
def test_off_the_main_thread_the_tool_fails_as_under_trl(setting, tmp_path, caplog):
    with ThreadPoolExecutor(1) as pool:
        trainer = pool.submit(play, tmp_path, ACT, "So", tools=[tool(slow)], options=options_of(setting)).result()
    assert "only works in main thread" in results(trainer)[0]
    assert "uses signals" not in caplog.text


def test_the_timeout_stops_a_moved_call_with_its_process_and_its_alarm(tmp_path):
    children, handler = [], signal.getsignal(signal.SIGURG)

    def act():
        signal.alarm(PATIENCE)
        if children:  # this call has waited for longer than the limit
            return "Done"
        children.append(subprocess.Popen(["sleep", str(PATIENCE)]))
        return children[0].wait()

    def forgetful():
        signal.alarm(PATIENCE)
        time.sleep(PATIENCE)

    trainer = play(tmp_path, ACT, "So", tools=[tool(act)], options={"tool_timeout": 0.5})
    assert all_results(trainer) == {"Done", "{'error': 'The tool timed out after 0.5 seconds.'}"}
    assert children[0].wait() == -signal.SIGKILL
    play(tmp_path, ACT, "So", tools=[tool(forgetful)], options={"tool_timeout": 0.2})
    assert (signal.alarm(0), signal.getsignal(signal.SIGURG)) == (0, handler)


@pytest.mark.parametrize(
    ("setting", "number", "error"),
    [
        *[(setting, signal.SIGINT, KeyboardInterrupt) for setting in ("script", "notebook", "ahead")],
        ("script", signal.SIGTERM, SystemExit),
    ],
)
def test_a_second_signal_in_a_moved_call_ends_the_run(setting, number, error, tmp_path, monkeypatch):
    monkeypatch.setattr("burnish.training.interruptions.ECHO_SECONDS", -1)
    numbers = [number] * 2

    def act():
        signal.alarm(0)
        while numbers:
            signal.raise_signal(numbers.pop())
        return "Done"

    trainer = build(tmp_path, tools=[tool(act)], options=options_of(setting))
    with scripted(trainer.chat, ACT, "So"):
        with pytest.raises(error):
            in_setting(setting, trainer.train)
        assert not trainer.scored
        trainer.train()
    assert results(trainer) == ["Done"]


@pytest.mark.parametrize("user", ["__init__", "reset", "act", "get_reward"])
def test_an_environment_moves_whole_and_is_not_changed_twice(user, tmp_path, caplog):
    class Counting:
        def __init__(self):
            self.database, self.count = sqlite3.connect(":memory:"), 0  # which works only on the thread that made it
            self._use("__init__")

        def reset(self):
            self.count = 0
            self._use("reset")

        def act(self) -> str:
            """Counts."""
            self.count += 1
            self._use("act")
            return f"{self.count} {where()}"

        def get_reward(self):
            self._use("get_reward")
            return self.count

        def _use(self, name):
            if name == user:
                signal.signal(signal.SIGALRM, give_up)
            self.database.execute("select 1")

    trainer = play(tmp_path, ACT + ACT, "So", environment_factory=Counting, options={"max_steps": 2})
    assert all_results(trainer) == {"1 main", "2 main"}
    assert (trainer.entry["rewards/Counting/mean"], trainer.entry["tools/call_frequency"]) == (2, 2)
    assert caplog.text.count("uses signals") == 1
