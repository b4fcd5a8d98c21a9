"""The routes that make a sampling session and sample from it. Samples have no order, but a repeat is not run again."""

import asyncio
import uuid
from functools import partial

from fastapi import APIRouter, Request
from tinker import types

from burnish.errors import InputError
from burnish.server import wire
from burnish.server.service import Json, Service, read, read_json


def router(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/api/v1")

    @routes.post("/create_sampling_session")
    async def create_sampling_session(request: Request) -> Json:
        asked = read(types.CreateSamplingSessionRequest, await request.body())
        entry = None if asked.model_path is None else await asyncio.to_thread(service.catalog.find, asked.model_path)
        base_model = service.served(entry.base_model if entry else asked.base_model, asked=asked.base_model)
        session = service.sessions.of(asked.session_id)
        sampler_id = f"{session.id}:sample:{asked.sampling_session_seq_id}"
        session.shelf.add(sampler_id, base_model, entry)
        return {"sampling_session_id": sampler_id}

    @routes.get("/samplers/{sampler_id}")
    async def sampler(sampler_id: str) -> Json:
        return {"sampler_id": sampler_id, "base_model": service.sessions.of(sampler_id).shelf.base_model(sampler_id)}

    @routes.post("/asample")
    async def asample(request: Request) -> Json:
        body = await request.body()
        asked = wire.read_sample(read_json(body))
        if (sampler_id := asked.sampling_session_id) is None:
            raise InputError("The request has no sampling_session_id. Create a sampling client first.")
        service.limits.check("max_num_samples", "num_samples", asked.num_samples)
        session = service.sessions.of(sampler_id)
        session.shelf.base_model(sampler_id)
        request_id = f"{sampler_id}:{uuid.uuid4().hex if asked.seq_id is None else asked.seq_id}"
        if request_id not in session.futures:
            session.futures.require_room(len(body))
            session.futures.open(request_id, len(body))
            session.sample(request_id, partial(session.shelf.sample, sampler_id, asked))
        sequence_ids = [f"{request_id}:{index}" for index in range(asked.num_samples)]
        return {"request_id": request_id, "sample_sequence_ids": sequence_ids}

    return routes
