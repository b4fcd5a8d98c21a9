"""What the SDK does not do on request: repeat a create or a sample, send half a body, or fall silent."""

import asyncio
import time
from contextlib import closing

import httpx
import pytest
from tinker.proto import tinker_public_pb2 as pb
from tiny import save_lettered

from burnish.server.adapter_pool import AdapterPool
from burnish.server.catalog import Catalog
from burnish.server.compute import ComputeThread
from burnish.server.hosted_model import HostedModel
from burnish.server.settings import Limits
from burnish.server.tinker import training_routes
from burnish.server.tinker.app import build_app
from burnish.server.tinker.service import Service


@pytest.fixture(scope="module")
def hosted(tmp_path_factory):
    save_lettered(folder := tmp_path_factory.mktemp("model"))
    return HostedModel(str(folder), {"bf16": False, "device": "cpu"})


class Caller:
    def __init__(self, service):
        self.service = service
        transport, headers = httpx.ASGITransport(build_app(service, None)), {"x-api-key": "tml-any"}
        self.http = httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1/api/v1/", headers=headers)

    async def post(self, route, **body):
        return (await self.http.post(route, json=body)).json()

    async def result(self, route, **body):
        return await self.post("retrieve_future", request_id=(await self.post(route, **body))["request_id"])

    async def session(self):
        return (await self.post("create_session", tags=[], user_metadata=None, sdk_version="0.43"))["session_id"]

    async def stepped(self, steps):
        """A new model's id. Its next seq_id is `steps + 1`."""
        model_id = (await self.result("create_model", **creation(await self.session())))["model_id"]
        for seq_id in range(1, steps + 1):
            assert "metrics" in await self.result("optim_step", model_id=model_id, seq_id=seq_id, adam_params={})
        return model_id

    async def finish(self, model_id):
        await self.post(f"sessions/{model_id.partition(':')[0]}/finish")

    def kept(self, model_id):
        return [entry.name for entry in self.service.catalog.checkpoints(model_id)]


def creation(session, number=0, **lora):
    return {"session_id": session, "model_seq_id": number, "base_model": "base", "lora_config": {"rank": 2, **lora}}


@pytest.fixture
def run(hosted, tmp_path):
    async def serve(test, catalog):
        limits = Limits(max_models=1, max_lora_rank=300, max_request_bytes=2000)
        service = Service({"base": hosted}, catalog, limits, ComputeThread(asyncio.get_running_loop()))
        await asyncio.wait_for(test(Caller(service)), 20)

    with closing(Catalog(tmp_path)) as catalog:
        yield lambda test: asyncio.run(serve(test, catalog))


def test_only_a_live_model_takes_a_place(run, hosted):
    async def test(caller):
        first, second = await caller.session(), await caller.session()
        nothing = dict.fromkeys(("train_attn", "train_mlp", "train_unembed"), False)
        assert (
            "Nothing would be trained" in (await caller.result("create_model", **creation(first, **nothing)))["error"]
        )
        made = [await caller.result("create_model", **creation(first, 1)) for _ in range(2)]
        assert [reply["model_id"] for reply in made] == [f"{first}:train:1"] * 2
        assert "--max_models" in (await caller.post("create_model", **creation(second)))["detail"]
        await caller.post(f"sessions/{first}/finish")
        with pytest.raises(ValueError, match="no model"):
            hosted.adapter(f"{first}:train:1")
        assert "model_id" in await caller.result("create_model", **creation(second))

    run(test)


def test_the_operators_limit_alone_bounds_the_rank(run):
    async def test(caller):
        session = await caller.session()
        for rank in (0, 301):
            reply = await caller.http.post("create_model", json=creation(session, rank=rank))
            assert reply.status_code == 422 and "allows 1 to 300 (--max_lora_rank)" in reply.text
        assert "model_id" in await caller.result("create_model", **creation(session, rank=300))

    run(test)


def test_an_unreadable_request_uses_up_its_number(run):
    async def test(caller):
        model_id = (await caller.result("create_model", **creation(await caller.session())))["model_id"]
        bodies = [pb.ForwardBackwardRequest(model_id=model_id, seq_id=n, loss_fn="x" * 3000) for n in (1, 2)]
        replies = [
            await caller.http.post("forward_backward", content=bodies[0].SerializeToString()),
            await caller.http.post("forward_backward", content=bodies[1].SerializeToString()[:1000]),
            await caller.http.post("save_weights", json={"model_id": model_id, "seq_id": 3, "path": "x" * 3000}),
            await caller.http.post("optim_step", json={"model_id": model_id, "seq_id": 4}),
        ]
        assert [reply.status_code for reply in replies] == [413, 422, 413, 422]
        saved = [await caller.result("save_weights", model_id=model_id, seq_id=5, path="a") for _ in range(2)]
        assert saved == [{"path": f"tinker://{model_id}/weights/a"}] * 2

    run(test)


def test_a_repeated_sample_is_drawn_once(run):
    async def test(caller):
        asked = {"session_id": await caller.session(), "sampling_session_seq_id": 0, "base_model": "base"}
        body = await caller.post("create_sampling_session", **asked)
        body |= {"prompt": {"chunks": [{"type": "encoded_text", "tokens": [3]}]}, "num_samples": 4}
        drawn = []
        for seq_id in (0, 0, 1):
            sent = await caller.post("asample", **body, seq_id=seq_id, sampling_params={"max_tokens": 4})
            drawn.append((await caller.http.post("retrieve_future", json={"request_id": sent["request_id"]})).content)
        assert len(pb.SampleResponse.FromString(drawn[0]).sequences) == 4
        assert drawn[0] == drawn[1] != drawn[2]

    run(test)


def test_a_cancelled_sample_stops(run, hosted, monkeypatch):
    monkeypatch.setattr(hosted, "pool", AdapterPool(hosted.base))

    async def test(caller):
        asked = {"session_id": await caller.session(), "sampling_session_seq_id": 0, "base_model": "base"}
        body = await caller.post("create_sampling_session", **asked)
        body |= {"prompt": {"chunks": [{"type": "encoded_text", "tokens": [3]}]}, "sampling_params": {"stop": []}}
        sent = {"request_id": (await caller.post("asample", **body))["request_id"]}
        while not caller.service.compute._num_sampling:
            await asyncio.sleep(0)
        assert (await caller.post("client/dynamic_config"))["sample_cancel_enabled"]
        assert (await caller.http.post("cancel_future", json=sent)).is_success
        assert "cancelled" in (await caller.post("retrieve_future", **sent))["error"]
        for _ in range(5):
            await asyncio.sleep(0)
        (slot,) = hosted.pool._idle
        assert not caller.service.compute._num_sampling and slot.sampler.stats.decode_steps <= 32

    run(test)


def test_a_silent_sessions_steps_are_saved_and_its_client_is_told_where(run):
    async def test(caller):
        model_id = await caller.stepped(2)
        caller.service.sessions.expire(time.monotonic() + 301)
        while caller.service.live_models:
            await asyncio.sleep(0.01)
        assert caller.kept(model_id) == ["autosave-000002"]
        assert "autosave-STEPS" in (await caller.post("get_info", model_id=model_id))["detail"]

    run(test)


@pytest.mark.parametrize(
    ("steps", "route", "is_deleted", "expected"),
    [
        (0, "save_weights_for_sampler", False, ["mine"]),
        (1, "save_weights", False, ["mine"]),
        (1, "save_weights", True, ["autosave-000001"]),
        (1, "save_weights_for_sampler", False, ["autosave-000001", "mine"]),
    ],
)
def test_only_steps_that_could_not_be_resumed_are_saved(run, steps, route, is_deleted, expected):
    async def test(caller):
        model_id = await caller.stepped(steps)
        saved = await caller.result(route, model_id=model_id, seq_id=steps + 1, path="mine")
        if is_deleted:
            caller.service.catalog.delete(saved["path"])
        await caller.finish(model_id)
        assert caller.kept(model_id) == expected

    run(test)


def test_an_autosave_replaces_the_last_one_and_nothing_of_the_clients(run, monkeypatch):
    async def test(caller):
        model_id, service, numbers = await caller.stepped(1), caller.service, iter(range(2, 99))

        async def send(route, **body):
            await caller.result(route, model_id=model_id, seq_id=next(numbers), **body)
            service.autosaves.save_due()
            return caller.kept(model_id)

        assert await send("optim_step", adam_params={}) == []
        monkeypatch.setitem(vars(service.limits), "autosave_interval", 0)
        assert await send("optim_step", adam_params={}) == ["autosave-000003"]
        assert await send("optim_step", adam_params={}) == ["autosave-000004"]
        assert await send("save_weights", path="autosave-000005") == ["autosave-000005"]
        newest, own = await send("optim_step", adam_params={})
        assert newest.startswith("autosave-000005-") and own == "autosave-000005"
        service.catalog.set_ttl(f"tinker://{model_id}/weights/{newest}", None)
        assert await send("optim_step", adam_params={}) == ["autosave-000006", newest, own]

    run(test)


def test_a_model_that_cannot_be_saved_stays_until_it_can(run, hosted, monkeypatch):
    save, failures = hosted.save, [OSError(28, "No space left on device")] * 2

    def failing(*args, **options):
        if failures:
            raise failures.pop()
        save(*args, **options)

    async def test(caller):
        await caller.finish(model_id := await caller.stepped(1))
        assert caller.kept(model_id) == ["autosave-000001"] and not failures

    monkeypatch.setattr(hosted, "save", failing)
    monkeypatch.setattr(training_routes, "_RETRY_SECONDS", 0)
    run(test)


def test_an_internal_error_shows_no_secret_and_no_escape(run, hosted, monkeypatch, caplog):
    def failing(*_):
        raise RuntimeError("\x1b[2J https://host/?api_key=planted-secret-1")

    async def test(caller):
        error = (await caller.result("create_model", **creation(await caller.session())))["error"]
        for text in (error, caplog.messages[0]):
            assert "https://host" in text and "planted-secret" not in text and "\x1b" not in text

    monkeypatch.setattr(hosted, "create", failing)
    run(test)
