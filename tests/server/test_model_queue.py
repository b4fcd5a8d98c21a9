import asyncio
import itertools
import json
import time

import pytest

from burnish.errors import InputError
from burnish.server.settings import Limits, Refusal
from burnish.server.tinker import futures as futures_module
from burnish.server.tinker.futures import Futures
from burnish.server.tinker.model_queue import ModelQueue


class Client:
    def __init__(self, gap_timeout=60, after_gap=None, **limits):
        self.futures, self.ran = Futures(Limits(**limits)), []
        self.queue = ModelQueue("model", self.futures, gap_timeout, after_gap)
        self.running = asyncio.create_task(self.queue.run())

    def send(self, seq_id, error=None, size=0, **options):
        async def work():
            self.ran.append(seq_id)
            await asyncio.sleep(0)
            if error:
                raise error
            return {"turn": len(self.ran)}

        return self.queue.submit(seq_id, lambda: work, size, **options)

    async def result(self, request_id):
        return json.loads((await self.futures.wait(request_id, 5)).body)


def in_loop(test):
    return lambda: asyncio.run(test())


@in_loop
async def test_requests_run_once_and_in_order_however_they_arrive():
    for arrivals in set(itertools.permutations([1, 1, 2, 3, 3])):
        client = Client()
        for seq_id in arrivals:
            client.send(seq_id)
            await asyncio.sleep(0)
        results = [await client.result(client.send(seq_id)) for seq_id in (3, 2, 1)]
        assert client.ran == [1, 2, 3]
        assert results == [{"turn": 3}, {"turn": 2}, {"turn": 1}]


@in_loop
async def test_a_refused_request_uses_up_its_number():
    def refuse():
        raise InputError("no good")

    client = Client()
    last = client.send(3)
    with pytest.raises(InputError, match="no good"):
        client.queue.submit(2, refuse)
    repeat = client.send(2)
    client.send(1)
    assert await client.result(last) == {"turn": 2}
    assert await client.result(repeat) == {"error": "no good", "category": "user"}
    assert client.ran == [1, 3]


@in_loop
async def test_a_failure_is_its_own_requests_result():
    client = Client()
    sent = [client.send(1, InputError("bad datum")), client.send(2, RuntimeError("no memory")), client.send(3)]
    user, server, good = [await client.result(request_id) for request_id in sent]
    assert user == {"error": "bad datum", "category": "user"}
    assert server["category"] == "server"
    assert "no memory" in server["error"]
    assert good == {"turn": 3}


@in_loop
async def test_a_gap_fails_the_requests_behind_it_and_later_ones_run():
    client = Client(gap_timeout=0.02)
    for request_id in [client.send(2), client.send(4)]:
        assert "seq_id 1 did not arrive" in (await client.result(request_id))["error"]
    await client.result(client.send(5))
    for late in (1, 2, 3, 4):
        client.send(late)
    await client.result(client.send(6))
    assert client.ran == [5, 6]


@in_loop
async def test_what_came_before_a_gap_is_cleared_before_the_next_request():
    async def clear():
        client.ran.append("clear")

    client = Client(gap_timeout=0.02, after_gap=clear)
    client.send(1)
    assert "error" in await client.result(client.send(3))
    client.send(4)
    await client.result(client.send(5))
    assert client.ran == [1, "clear", 4, 5]


@in_loop
async def test_a_closed_queue_runs_only_as_far_as_its_last_save():
    client = Client()
    for seq_id in range(1, 6):
        client.send(seq_id, durable=seq_id == 3)
    client.queue.close()
    await client.running
    assert client.ran == [1, 2, 3]


@in_loop
async def test_a_stray_number_does_not_cost_the_model_its_place():
    client = Client(gap_timeout=0.02)
    assert "error" in await client.result(client.send(10**12))
    assert await client.result(client.send(1)) == {"turn": 1}


@in_loop
async def test_waiting_behind_slow_work_is_no_gap():
    async def slow():
        await asyncio.sleep(0.05)
        return {}

    client = Client(gap_timeout=0.01)
    client.queue.submit(1, lambda: slow)
    assert await client.result(client.send(2)) == {"turn": 1}


@in_loop
async def test_a_full_queue_refuses_until_it_has_room():
    client = Client(max_queued_requests=2, max_request_bytes=1)
    client.send(1, size=10)
    with pytest.raises(InputError, match="10 bytes"):
        client.send(2, size=10)
    last = client.send(3)
    with pytest.raises(InputError, match="max_queued_requests"):
        client.send(4)
    await client.result(last)
    await client.result(client.send(5, size=16))
    assert client.ran == [1, 3, 5]


@in_loop
async def test_a_poll_is_held_until_its_result_or_its_time():
    client = Client()
    second = client.send(2)
    assert await client.futures.wait(second, 0.01) is None
    poll = asyncio.create_task(client.result(second))
    await asyncio.sleep(0.01)
    client.send(1)
    assert await poll == {"turn": 2}


@in_loop
async def test_a_repeat_of_an_expired_request_is_not_run_again():
    client = Client()
    await client.result(first := client.send(1))
    client.futures.expire(time.monotonic() + futures_module.KEPT_SECONDS - 5)
    assert first in client.futures
    client.futures.expire(time.monotonic() + futures_module.KEPT_SECONDS + 5)
    with pytest.raises(Refusal, match="no longer kept") as refusal:
        await client.result(client.send(1))
    assert (refusal.value.status, client.ran) == (404, [1])


def test_results_that_were_read_make_room_first(monkeypatch):
    monkeypatch.setattr(futures_module, "KEPT_BYTES", 250_000)

    async def large():
        return bytes(100_000)

    async def kept():
        futures = Futures(Limits())
        for name in "abc":
            futures.open(name)
            await futures.fulfil(name, large)
            if name == "b":
                await futures.wait(name, 1)
        return [name for name in "abc" if name in futures]

    assert asyncio.run(kept()) == ["a", "c"]
