"""What the SDK does not do on request: repeat a create or a sample, or send half a body."""

import asyncio
from contextlib import closing

import httpx
import pytest
from tinker.proto import tinker_public_pb2 as pb
from tiny import save_lettered

from burnish.server.app import build_app
from burnish.server.catalog import Catalog
from burnish.server.compute import Compute
from burnish.server.limits import Limits
from burnish.server.service import Service
from burnish.server.workshop import Workshop


@pytest.fixture(scope="module")
def workshop(tmp_path_factory):
    save_lettered(folder := tmp_path_factory.mktemp("model"))
    return Workshop(str(folder), {"bf16": False, "device": "cpu"})


class Caller:
    def __init__(self, app):
        transport, headers = httpx.ASGITransport(app), {"x-api-key": "tml-any"}
        self.http = httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1/api/v1/", headers=headers)

    async def post(self, route, **body):
        return (await self.http.post(route, json=body)).json()

    async def result(self, route, **body):
        return await self.post("retrieve_future", request_id=(await self.post(route, **body))["request_id"])

    async def session(self):
        return (await self.post("create_session", tags=[], user_metadata=None, sdk_version="0.43"))["session_id"]


def creation(session, number=0, **lora):
    return {"session_id": session, "model_seq_id": number, "base_model": "base", "lora_config": {"rank": 2, **lora}}


@pytest.fixture
def run(workshop, tmp_path):
    async def serve(test, catalog):
        limits = Limits(max_models=1, max_lora_rank=300, max_request_bytes=2000)
        service = Service({"base": workshop}, catalog, limits, Compute(asyncio.get_running_loop()))
        await asyncio.wait_for(test(Caller(build_app(service, None))), 20)

    with closing(Catalog(tmp_path)) as catalog:
        yield lambda test: asyncio.run(serve(test, catalog))


def test_only_a_live_model_takes_a_place(run, workshop):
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
            workshop.adapter(f"{first}:train:1")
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
