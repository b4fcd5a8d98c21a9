"""The routes that create a model, and those that then wait in its queue: passes, optimizer steps and saves."""

import asyncio
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request
from tinker import types
from tinker.proto import tinker_public_pb2 as pb

from burnish.errors import InputError
from burnish.learner.adapters import Adam
from burnish.model.lora import Lora
from burnish.server.auth import HEAD_BYTES
from burnish.server.hosted_model import HostedModel
from burnish.server.settings import Refusal
from burnish.server.tinker import wire
from burnish.server.tinker.futures import Result, Work
from burnish.server.tinker.model_queue import GradientAccumulator, ModelQueue, RequestPart
from burnish.server.tinker.service import Service, Session, TrainingModel
from burnish.server.tinker.wire import Json, read_json, read_message

Call = Callable[[], Result]  # for the compute thread
_Save = types.SaveWeightsRequest | types.SaveWeightsForSamplerRequest | types.SaveWeightsExternalRequest
_RETRY_SECONDS = 10.0  # between attempts to save a model whose session has ended


def _add_creation_routes(routes: APIRouter, service: Service) -> None:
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
    hosted = service.hosted_models[base_model]

    def build() -> Json:
        make(hosted, model_id)
        service.catalog.add_run(model_id, base_model, lora, metadata)
        return {"model_id": model_id, "type": message.type}

    service.live_models.add(model_id)
    accumulator = GradientAccumulator(hosted, model_id, limits)
    queue = ModelQueue(model_id, session.futures, limits.gap_timeout, partial(session.call, accumulator.clear))
    session.models[model_id] = TrainingModel(model_id, base_model, hosted, lora["rank"], queue, accumulator)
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
    await session.call(partial(model.hosted.release, model_id))


def add_routes(routes: APIRouter, service: Service) -> None:
    _add_creation_routes(routes, service)

    @routes.post("/forward_backward")
    async def forward_backward(request: Request) -> Json:
        body = await request.body()
        try:
            call = wire.read_forward(body)
        except InputError as error:
            consume_seq_id(service, body, error)
            raise
        part = None if call.forward_only else wire.request_part(call)
        return _submit(service, call.model_id, call.seq_id, len(body), partial(_forward, call, part), part=part)

    def add(path: str, kind: Any, prepare: Callable[..., Call], *, durable: bool = True) -> None:
        @routes.post(path)
        async def submit(request: Request) -> Json:
            body = await request.body()
            model_id, seq_id = map(read_json(body).get, ("model_id", "seq_id"))
            if not (isinstance(model_id, str) and isinstance(seq_id, int)):
                raise InputError("The request is malformed: it needs a model_id and a seq_id.")
            return _submit(
                service,
                model_id,
                seq_id,
                len(body),
                lambda model: prepare(service, read_message(kind, body), model),
                durable=durable,
            )

    add("/optim_step", types.OptimStepRequest, _step, durable=False)
    add("/save_weights", types.SaveWeightsRequest, _save_state)
    add("/save_weights_for_sampler", types.SaveWeightsForSamplerRequest, _save_for_sampler)
    add("/save_weights_external", types.SaveWeightsExternalRequest, _save_external)


def consume_seq_id(service: Service, body: bytes, error: InputError) -> None:
    """Fail an unreadable request in its place in the queue, if its start shows that, so that it leaves no gap."""

    def refuse(model: TrainingModel) -> Call:
        raise error

    if ids := _peek_ids(body):
        model_id, seq_id = ids
        size = service.limits.max_request_bytes if (is_oversized := isinstance(error, Refusal)) else len(body)
        part = None if body.startswith(b"{") else RequestPart(seq_id, 1, size, size)
        with suppress(InputError):
            _submit(service, model_id, seq_id, 0, refuse, part=part)
        if part and is_oversized:
            raise Refusal(413, f"{error} A forward_backward right before it may be of the same batch, and is undone.")


def _peek_ids(body: bytes) -> tuple[str, int] | None:
    """Find the model id and `seq_id` at the start of a body. The SDK writes them first, in JSON as in protobuf."""
    if found := re.match(rb'{"model_id": ?"([\w:]+)",.*?"seq_id": ?(\d+),', body[:HEAD_BYTES]):
        return found[1].decode(), int(found[2])
    for length in range(HEAD_BYTES):
        with suppress(InputError):
            if (call := wire.read_forward(body[:length])).model_id and call.seq_id:
                return call.model_id, call.seq_id
    return None


def _submit(
    service: Service,
    model_id: str,
    seq_id: int,
    size: int,
    prepare: Callable[[TrainingModel], Call],
    *,
    durable: bool = False,
    part: RequestPart | None = None,
) -> Json:
    session = service.sessions.of(model_id)
    model = session.model(model_id)

    def work() -> Work:
        return partial(session.call, prepare(model))

    async def skip(fault: str) -> None:
        if part:
            await session.call(partial(model.accumulator.skip, part, fault))

    return {
        "request_id": model.queue.submit(seq_id, work, size, durable=durable, if_refused=skip),
        "model_id": model_id,
    }


def _forward(call: pb.ForwardBackwardRequest, part: RequestPart | None, model: TrainingModel) -> Call:
    def run(continues: bool = False) -> bytes:
        config, sequences = wire.loss_config(call), wire.sequences(call, model.hosted)
        found = model.hosted.run(
            model.id, sequences, call.loss_fn, config, learn=not call.forward_only, continues=continues
        )
        return wire.forward_reply(*found)

    return partial(model.accumulator.add, part, run) if part else run


def _step(service: Service, message: types.OptimStepRequest, model: TrainingModel) -> Call:
    if not isinstance(params := message.optim_params, types.AdamParams):
        raise InputError(f"The optimizer {params.type!r:.60} is not supported. Give AdamParams.")
    adam = Adam(**params.model_dump())

    def step() -> Json:
        metrics = model.hosted.step(model.id, adam)
        service.autosaves.note_step(model.id, model.hosted)
        return {"metrics": metrics}

    return partial(model.accumulator.step, step)


def _save_state(service: Service, message: types.SaveWeightsRequest, model: TrainingModel) -> Call:
    def save() -> Json:
        saved = _save(service, message, model, "weights", overwrite=message.overwrite, metadata=message.user_metadata)
        service.autosaves.note_state(model.id, saved["path"])
        return saved

    return save


def _save_for_sampler(service: Service, message: types.SaveWeightsForSamplerRequest, model: TrainingModel) -> Call:
    if message.sampling_session_seq_id is None:
        if message.kind == "inflight":
            raise InputError("Inflight weights have no path. Use save_weights_and_get_sampling_client.")
        return partial(_save, service, message, model, "sampler_weights", metadata=message.user_metadata)
    if message.path is not None:
        raise InputError("Give a path or a sampling_session_seq_id, not both.")
    session = service.sessions.of(model.id)
    sampler_id = f"{session.id}:sample:{message.sampling_session_seq_id}"

    def publish() -> Json:
        samplers, adapter = session.samplers, model.hosted.adapter(model.id)
        if message.kind == "inflight":
            samplers.add_inflight(sampler_id, model.base_model, adapter, model.id)
        else:
            samplers.add_snapshot(sampler_id, model.base_model, adapter)
        return {"sampling_session_id": sampler_id}

    return publish


def _save_external(service: Service, message: types.SaveWeightsExternalRequest, model: TrainingModel) -> Call:
    if message.age_encryption_recipients:
        raise InputError("age_encryption_recipients is not supported. Leave it out, and encrypt the downloaded files.")
    return partial(_save, service, message, model, "external_weights")


def _save(service: Service, message: _Save, model: TrainingModel, kind: str, **options: Any) -> Json:
    def write(folder: Path) -> None:
        model.hosted.save(model.id, folder, optimizer=kind == "weights")

    name = f"{message.seq_id:06}" if message.path is None else message.path
    return {"path": service.catalog.save(model.id, kind, name, write, ttl=message.ttl_seconds, **options)}
