"""The routes that create a model, new or from a checkpoint, and keep it until its session ends."""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request
from tinker import types

from burnish.errors import InputError
from burnish.model.lora import Lora
from burnish.server.hosted_model import HostedModel
from burnish.server.tinker.model_queue import GradientAccumulator, ModelQueue
from burnish.server.tinker.service import Service, Session, TrainingModel
from burnish.server.tinker.wire import Json, read_message

_RETRY_SECONDS = 10.0  # between attempts to save a model whose session has ended


def router(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/api/v1")

    @routes.post("/create_model")
    async def create_model(request: Request) -> Json:
        message = read_message(types.CreateModelRequest, await request.body())
        if message.lora_config is None:
            raise InputError("This server trains LoRA adapters only. Give a lora_config.")
        lora = message.lora_config.model_dump()

        def make(hosted: HostedModel, model_id: str) -> None:
            hosted.create(model_id, Lora(**lora))

        return _start_model(service, message, service.served(message.base_model), lora, make)

    @routes.post("/load_weights")
    async def load_weights(request: Request) -> Json:
        message = read_message(types.LoadWeightsRequest, await request.body())
        entry = await asyncio.to_thread(service.catalog.find, message.path)
        if message.optimizer and entry.kind != "weights":
            raise InputError(f"{entry.path} has no optimizer state. Load it without, or give a path from save_state.")

        def make(hosted: HostedModel, model_id: str) -> None:
            hosted.load(model_id, entry.verified(), optimizer=message.optimizer)

        return _start_model(
            service, message, service.served(entry.base_model, expected=message.base_model), entry.lora, make
        )

    @routes.post("/get_info")
    async def get_info(request: Request) -> Json:
        model_id = read_message(types.GetInfoRequest, await request.body()).model_id
        model = service.sessions.of(model_id).model(model_id)
        name, folder = model.base_model, Path(model.base_model)
        data = {"model_name": name, "tokenizer_id": str(folder.absolute()) if folder.is_dir() else name}
        return {"model_id": model_id, "model_data": data, "model_name": name, "is_lora": True, "lora_rank": model.rank}

    return routes


def _start_model(
    service: Service,
    message: types.CreateModelRequest | types.LoadWeightsRequest,
    base_model: str,
    lora: Mapping[str, Any],
    make: Callable[[HostedModel, str], None],
) -> Json:
    session, limits = service.sessions.of(message.session_id), service.limits
    model_id = f"{session.id}:train:{message.model_seq_id}"  # the SDK works this out for itself after a load
    request_id = f"{model_id}:0"
    reply = {"request_id": request_id, "model_id": model_id}
    if model_id in session.models or request_id in session.futures:
        return reply
    if message.optimizer_config is not None and message.optimizer_config.type != "adamw":
        raise InputError(f"The optimizer {message.optimizer_config.type!r:.60} is not supported. Use adamw.")
    limits.check("max_lora_rank", "The LoRA rank", lora["rank"])
    if len(service.live_models) >= limits.max_models:
        raise InputError(
            f"This server is training {limits.max_models} models, the most that it allows (--max_models). "
            "Close a ServiceClient that is done, or wait for one."
        )
    metadata = message.user_metadata and {key: str(value) for key, value in message.user_metadata.items()}

    def build() -> Json:
        make(service.hosted_models[base_model], model_id)
        service.catalog.add_run(model_id, base_model, lora, metadata)
        return {"model_id": model_id, "type": message.type}

    service.live_models.add(model_id)
    accumulator = GradientAccumulator(service.hosted_models[base_model], model_id, limits)
    queue = ModelQueue(model_id, session.futures, limits.gap_timeout, partial(session.call, accumulator.clear))
    session.models[model_id] = TrainingModel(base_model, lora["rank"], queue, accumulator)
    session.futures.open(request_id)
    session.train(_run_model(service, session, model_id, request_id, build))
    return reply


async def _run_model(
    service: Service, session: Session, model_id: str, request_id: str, build: Callable[[], Json]
) -> None:
    """Build the model, run its queue until the session ends, save its remaining steps, and release it."""
    model = session.models[model_id]
    if is_made := await session.futures.fulfil(request_id, partial(session.call, build)):
        await model.queue.run()
    del session.models[model_id]
    model.queue.abandon("This request was not run, since its model could not be made or its session has ended.")
    while is_made and not await session.call(partial(service.autosaves.finish, model_id)):
        await asyncio.sleep(_RETRY_SECONDS)
    service.live_models.remove(model_id)
    await session.call(partial(service.hosted_models[model.base_model].release, model_id))
