import asyncio
import threading
import time
from functools import partial

import pytest

from burnish.server.compute import ComputeThread
from burnish.server.settings import Limits, Refusal
from burnish.server.tinker.model_queue import ModelQueue
from burnish.server.tinker.service import Sessions, TrainingModel


def new_sessions():
    return Sessions(ComputeThread(asyncio.get_running_loop()), Limits(session_timeout=100))


def test_only_a_silent_session_is_released():
    async def check():
        sessions, samplers = new_sessions(), [["weights"] for _ in range(3)]
        silent, beating, polling = map(sessions.create, samplers)
        polling.futures.open("slow")
        poll = asyncio.create_task(polling.poll("slow", 5))
        for session in (silent, beating, polling):
            session.last_seen -= 200
        sessions.of(f"{beating.id}:train:0")
        await asyncio.sleep(0)
        sessions.expire(time.monotonic())
        await asyncio.sleep(0.05)
        assert samplers == [[], ["weights"], ["weights"]]
        with pytest.raises(Refusal, match="resume from a saved checkpoint") as refusal:
            sessions.of(silent.id)
        assert refusal.value.status == 404
        poll.cancel()

    asyncio.run(check())


def test_a_finished_session_runs_its_training_and_drops_its_samples():
    async def check():
        sessions, ran = new_sessions(), []
        session = sessions.create([])
        queue = ModelQueue("model", session.futures, 60)
        session.models["model"] = TrainingModel("model", "base", None, 1, queue, None)
        session.train(queue.run())
        queue.submit(1, lambda: partial(session.call, lambda: ran.append("save") or {}))
        behind_gap = queue.submit(3, lambda: partial(session.call, lambda: ran.append("step") or {}))
        session.futures.open("sample")
        session.sample("sample", asyncio.Event().wait)
        await asyncio.wait_for(sessions.end(session.id), 5)
        assert ran == ["save"]
        for request_id in (behind_gap, "sample"):
            assert b"session ended" in (await session.futures.wait(request_id, 1)).body

    asyncio.run(check())


def test_a_stop_lets_the_running_call_answer_and_starts_no_other():
    async def check(compute):
        started, ran = threading.Event(), []

        def slow():
            started.set()
            while not compute._is_stopped:
                time.sleep(0.01)

        running, waiting = (asyncio.create_task(compute.call(call)) for call in (slow, partial(ran.append, "step")))
        await asyncio.to_thread(started.wait)
        await compute.stop()
        assert running.done()
        await asyncio.sleep(0.05)
        assert not waiting.done() and not ran

    async def on_two_threads():
        await asyncio.to_thread(asyncio.run, check(ComputeThread(asyncio.get_running_loop())))

    asyncio.run(on_two_threads())


def test_a_busy_session_takes_turns_with_another():
    async def turns():
        sessions, ran = new_sessions(), []
        busy, other = sessions.create([]), sessions.create([])
        calls = [(busy, "a")] * 4 + [(other, "b")] * 2
        await asyncio.gather(*(session.call(partial(ran.append, name)) for session, name in calls))
        return "".join(ran)

    assert asyncio.run(turns()) == "ababaa"


def test_samples_get_more_than_a_token_between_training_calls():
    async def events():
        compute, ran = ComputeThread(asyncio.get_running_loop()), []

        async def decode():
            for _ in range(50):
                ran.append("token")
                await asyncio.sleep(0)

        def train():
            time.sleep(0.2)
            ran.append("train")

        await asyncio.gather(compute.sample(decode), compute.call(train), compute.call(train))
        return ran

    assert asyncio.run(events())[-2:] == ["token", "train"]
