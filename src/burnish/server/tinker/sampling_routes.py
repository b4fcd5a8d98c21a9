"""The routes that create a sampling session and sample from it. Samples have no order, and a repeat is run once."""

import asyncio
import uuid
from functools import partial

from fastapi import APIRouter, Request
from tinker import types

from burnish.errors import InputError
from burnish.server.tinker.sampling import read_sample
from burnish.server.tinker.service import Service
from burnish.server.tinker.wire import Json, read_json, read_message


def add_routes(routes: APIRouter, service: Service) -> None:
    @routes.post("/create_sampling_session")
    async def create_sampling_session(request: Request) -> Json:
        message = read_message(types.CreateSamplingSessionRequest, await request.body())
        entry = (
            None if message.model_path is None else await asyncio.to_thread(service.catalog.find, message.model_path)
        )
        base_model = service.served(entry.base_model if entry else message.base_model, expected=message.base_model)
        session = service.sessions.of(message.session_id)
        sampler_id = f"{session.id}:sample:{message.sampling_session_seq_id}"
        session.samplers.add(sampler_id, base_model, entry)
        return {"sampling_session_id": sampler_id}

    @routes.get("/samplers/{sampler_id}")
    async def sampler(sampler_id: str) -> Json:
        return {"sampler_id": sampler_id, "base_model": service.sessions.of(sampler_id).samplers.base_model(sampler_id)}

    @routes.post("/asample")
    async def asample(request: Request) -> Json:
        body = await request.body()
        message = read_sample(read_json(body))
        if (sampler_id := message.sampling_session_id) is None:
            raise InputError("The request has no sampling_session_id. Create a sampling client first.")
        service.limits.check("max_num_samples", "num_samples", message.num_samples)
        session = service.sessions.of(sampler_id)
        session.samplers.base_model(sampler_id)
        request_id = f"{sampler_id}:{uuid.uuid4().hex if message.seq_id is None else message.seq_id}"
        if request_id not in session.futures:
            session.futures.require_room(len(body))
            session.futures.open(request_id, len(body))
            session.sample(request_id, partial(session.samplers.sample, sampler_id, message))
        sequence_ids = [f"{request_id}:{index}" for index in range(message.num_samples)]
        return {"request_id": request_id, "sample_sequence_ids": sequence_ids}
