"""Builds the web application, and holds its routes for the server's configuration, sessions and futures."""

import asyncio
from contextlib import suppress
from functools import partial

from fastapi import APIRouter, FastAPI, Request
from fastapi.responses import JSONResponse, Response
from starlette.types import ASGIApp
from tinker import types

from burnish.errors import InputError
from burnish.server.auth import AuthMiddleware
from burnish.server.settings import Refusal
from burnish.server.tinker import checkpoint_routes, sampling_routes, training_routes
from burnish.server.tinker.model_queue import PART_DATUMS
from burnish.server.tinker.sampling_sessions import SamplingSessions
from burnish.server.tinker.service import Service
from burnish.server.tinker.wire import Json, read_message

_OPEN_POLLS = 256  # of one sampling client; each costs it two connections, and many systems allow it 1024
_POLL_SECONDS = 30.0  # the SDK gives up on a request after 45, and polls again at once


def build_app(service: Service, key: str | None) -> ASGIApp:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    routes = APIRouter(prefix="/api/v1")
    _add_session_routes(routes, service)
    training_routes.add_routes(routes, service)
    sampling_routes.add_routes(routes, service)
    _add_server_routes(routes, service)
    app.include_router(routes)
    app.include_router(checkpoint_routes.router(service.catalog))

    @app.api_route("/{path:path}", methods=["GET", "POST", "PUT", "PATCH", "DELETE"])
    async def unsupported(path: str, request: Request) -> None:
        raise Refusal(404, f"{request.method} /{path:.200} is not supported by this server.")

    @app.exception_handler(InputError)
    async def refuse(request: Request, error: InputError) -> Response:
        return JSONResponse({"detail": str(error)}, error.status if isinstance(error, Refusal) else 422)

    open_paths = (f"{routes.prefix}/healthz", checkpoint_routes.DOWNLOADS)  # a download's link is signed
    return AuthMiddleware(
        app, key, open_paths, service.limits.max_request_bytes, partial(training_routes.consume_seq_id, service)
    )


def _add_server_routes(routes: APIRouter, service: Service) -> None:
    @routes.get("/healthz")
    async def health() -> Json:
        return {"status": "ok"}

    @routes.post("/client/config")
    async def config() -> Json:
        """Return the settings with which the SDK stays within the server's limits by itself."""
        limits = service.limits
        return {
            # If it sends a batch's chunks together and one is refused, it never sends the first, but waits for it.
            "parallel_fwdbwd_chunks": False,
            "fwdbwd_max_chunk_bytes_count": limits.part_bytes,
            "fwdbwd_max_chunk_len": PART_DATUMS,
            "fwdbwd_dispatch_bytes_semaphore_size": 2 * limits.max_request_bytes,
            "sample_max_concurrent_requests": min(max(limits.max_queued_requests // 2, 1), _OPEN_POLLS),
        }

    @routes.post("/client/dynamic_config")
    async def dynamic_config() -> Json:
        return {"sample_cancel_enabled": True}

    @routes.post("/telemetry")
    async def discard_telemetry() -> Json:
        return {"status": "accepted"}

    @routes.get("/get_server_capabilities")
    async def capabilities() -> Json:
        models = [
            {"model_name": name, "max_context_length": hosted.max_length, "trainable": True, "sampleable": True}
            for name, hosted in service.hosted_models.items()
        ]
        return {"supported_models": models}


def _add_session_routes(routes: APIRouter, service: Service) -> None:
    sessions = service.sessions

    @routes.post("/retrieve_future")
    async def retrieve_future(request: Request) -> Response:
        request_id = read_message(types.FutureRetrieveRequest, await request.body()).request_id
        if (reply := await sessions.of(request_id).poll(request_id, _POLL_SECONDS)) is None:
            return JSONResponse({"type": "try_again", "request_id": request_id, "queue_state": "active"}, 408)
        return reply

    @routes.post("/cancel_future", status_code=204)
    async def cancel_future(request: Request) -> None:
        request_id = read_message(types.FutureRetrieveRequest, await request.body()).request_id
        with suppress(Refusal):  # the end of the session has stopped it
            sessions.of(request_id).cancel(request_id)

    @routes.post("/create_session")
    async def create_session(request: Request) -> Json:
        read_message(types.CreateSessionRequest, await request.body())
        session = sessions.create(SamplingSessions(service.hosted_models, service.limits.max_samplers))
        return {"session_id": session.id}

    @routes.post("/session_heartbeat")
    async def heartbeat(request: Request) -> Json:
        # 410 is what tells the SDK to stop sending them.
        sessions.of(read_message(types.SessionHeartbeatRequest, await request.body()).session_id, status=410)
        return {"type": "session_heartbeat"}

    @routes.post("/sessions/{session_id}/finish")
    async def finish(session_id: str) -> Json:
        if (closing := sessions.end(session_id)) is not None:
            await asyncio.wait([closing], timeout=_POLL_SECONDS)
        return {}
