"""The routes that take their turn in a model's line: passes, optimizer steps and saves."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request
from tinker import types

from burnish.errors import InputError
from burnish.server import wire
from burnish.server.futures import Result, Work
from burnish.server.guard import HEAD
from burnish.server.service import Json, Service, read, read_json
from burnish.server.sessions import Session
from burnish.server.workshop import Adam, Workshop

Call = Callable[[], Result]  # for the compute thread
_Save = types.SaveWeightsRequest | types.SaveWeightsForSamplerRequest | types.SaveWeightsExternalRequest


@dataclass(frozen=True)
class _Target:
    service: Service
    session: Session
    model_id: str
    base_model: str

    @property
    def workshop(self) -> Workshop:
        return self.service.workshops[self.base_model]


def router(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/api/v1")

    @routes.post("/forward_backward")
    async def forward_backward(request: Request) -> Json:
        body = await request.body()
        try:
            call = wire.read_pass(body)
        except InputError as error:
            use_up_number(service, body, error)
            raise
        return _submit(service, call.model_id, call.seq_id, len(body), lambda target: partial(_run, target, call))

    def add(path: str, kind: Any, prepare: Callable[[Any, _Target], Call]) -> None:
        @routes.post(path)
        async def submit(request: Request) -> Json:
            body = await request.body()
            model_id, seq_id = map(read_json(body).get, ("model_id", "seq_id"))
            if not (isinstance(model_id, str) and isinstance(seq_id, int)):
                raise InputError("The request is malformed: it needs a model_id and a seq_id.")
            return _submit(service, model_id, seq_id, len(body), lambda target: prepare(read(kind, body), target))

    add("/optim_step", types.OptimStepRequest, _step)
    add("/save_weights", types.SaveWeightsRequest, _save_state)
    add("/save_weights_for_sampler", types.SaveWeightsForSamplerRequest, _save_for_sampler)
    add("/save_weights_external", types.SaveWeightsExternalRequest, _save_external)
    return routes


def use_up_number(service: Service, body: bytes, error: InputError) -> None:
    """For a request that cannot be read whole. If its start does not say whose it is, it leaves a gap."""

    def refuse(target: _Target) -> Call:
        raise error

    if place := _place_in_line(body):
        with suppress(InputError):
            _submit(service, *place, 0, refuse)


def _place_in_line(body: bytes) -> tuple[str, int] | None:
    """The SDK writes both before anything long, in JSON as in protobuf."""
    if found := re.match(rb'{"model_id": ?"([\w:]+)",.*?"seq_id": ?(\d+),', body[:HEAD]):
        return found[1].decode(), int(found[2])
    for length in range(HEAD):
        with suppress(InputError):
            if (call := wire.read_pass(body[:length])).model_id and call.seq_id:
                return call.model_id, call.seq_id
    return None


def _submit(service: Service, model_id: str, seq_id: int, size: int, prepare: Callable[[_Target], Call]) -> Json:
    session = service.sessions.of(model_id)
    model = session.model(model_id)

    def work() -> Work:
        return partial(session.call, prepare(_Target(service, session, model_id, model.base_model)))

    return {"request_id": model.line.submit(seq_id, work, size), "model_id": model_id}


def _run(target: _Target, call: wire.Pass) -> bytes:
    sequences = wire.sequences(call, target.workshop)
    return wire.pass_reply(
        *target.workshop.run(target.model_id, sequences, call.loss, call.config, learn=not call.forward_only)
    )


def _step(asked: types.OptimStepRequest, target: _Target) -> Call:
    if not isinstance(params := asked.optim_params, types.AdamParams):
        raise InputError(f"The optimizer {params.type!r:.60} is not supported. Give AdamParams.")
    adam = Adam(**params.model_dump())
    return lambda: {"metrics": target.workshop.step(target.model_id, adam)}


def _save_state(asked: types.SaveWeightsRequest, target: _Target) -> Call:
    return partial(_save, asked, target, "weights", overwrite=asked.overwrite, metadata=asked.user_metadata)


def _save_for_sampler(asked: types.SaveWeightsForSamplerRequest, target: _Target) -> Call:
    if asked.kind != "snapshot":
        raise InputError(f"Samplers of the kind {asked.kind} are not supported. Take a snapshot after each update.")
    if asked.sampling_session_seq_id is None:
        return partial(_save, asked, target, "sampler_weights", metadata=asked.user_metadata)
    if asked.path is not None:
        raise InputError("Give a path or a sampling_session_seq_id, not both.")
    sampler_id = f"{target.session.id}:sample:{asked.sampling_session_seq_id}"

    def snapshot() -> Json:
        target.session.shelf.add_snapshot(sampler_id, target.base_model, target.workshop.adapter(target.model_id))
        return {"sampling_session_id": sampler_id}

    return snapshot


def _save_external(asked: types.SaveWeightsExternalRequest, target: _Target) -> Call:
    if asked.age_encryption_recipients:
        raise InputError("age_encryption_recipients is not supported. Leave it out, and encrypt the downloaded files.")
    return partial(_save, asked, target, "external_weights")


def _save(asked: _Save, target: _Target, kind: str, **options: Any) -> Json:
    def write(folder: Path) -> None:
        target.workshop.save(target.model_id, folder, optimizer=kind == "weights")

    name = f"{asked.seq_id:06}" if asked.path is None else asked.path
    return {"path": target.service.catalog.save(target.model_id, kind, name, write, ttl=asked.ttl_seconds, **options)}
