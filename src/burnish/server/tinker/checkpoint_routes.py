"""The routes with which the SDK's `RestClient` and the `tinker` command list, download and delete checkpoints.

The `tinker` command fetches files without the key, so the route under `DOWNLOADS` is guarded by a signature instead,
which is good for one file of one save, for a short time, and only until the server stops.
"""

import hmac
import secrets
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlencode

from fastapi import APIRouter, Body, Depends, HTTPException, Query, Request
from fastapi.responses import FileResponse

from burnish.errors import InputError
from burnish.server.catalog import KINDS, Catalog, CatalogEntry, MissingError, TrainingRun
from burnish.server.tinker.wire import Json

DOWNLOADS = "/api/v1/download"
LINK_SECONDS = 900  # the `tinker` command asks for new links when five minutes are left
_RUNS = "/api/v1/training_runs"
_CHECKPOINT = _RUNS + "/{run}/checkpoints/{kind}/{name}"
_Count = Annotated[int, Query(ge=0)]


def router(catalog: Catalog) -> APIRouter:
    """Return the routes. FastAPI runs plain functions in threads, so a slow disk holds up no other route."""
    routes = APIRouter(dependencies=[Depends(_as_http_errors)])
    _add_listings(routes, catalog)
    _add_changes(routes, catalog)
    _add_downloads(routes, catalog)
    return routes


def _add_listings(routes: APIRouter, catalog: Catalog) -> None:
    @routes.get(_RUNS)
    def runs(limit: _Count = 20, offset: _Count = 0) -> Json:
        page, cursor = _page(catalog.runs(), limit, offset)
        return {"training_runs": [_run(run, catalog) for run in page], "cursor": cursor}

    @routes.get(_RUNS + "/{run}")
    def one_run(run: str) -> Json:
        return _run(catalog.run(run), catalog)

    @routes.get(_RUNS + "/{run}/checkpoints")
    def checkpoints_of_run(run: str) -> Json:
        return {"checkpoints": [_checkpoint(entry) for entry in catalog.checkpoints(run)]}

    @routes.get("/api/v1/checkpoints")
    def checkpoints(limit: _Count = 100, offset: _Count = 0) -> Json:
        page, cursor = _page(catalog.checkpoints(), limit, offset)
        return {"checkpoints": [_checkpoint(entry) for entry in page], "cursor": cursor}

    @routes.post("/api/v1/weights_info")
    def weights_info(tinker_path: Annotated[str, Body(embed=True)]) -> Json:
        entry = catalog.find(tinker_path)
        parts = {name: entry.lora.get(name) for name in ("train_attn", "train_mlp", "train_unembed")}
        return {"base_model": entry.base_model, "is_lora": True, "lora_rank": entry.lora["rank"], **parts}


def _add_changes(routes: APIRouter, catalog: Catalog) -> None:
    @routes.delete(_CHECKPOINT, status_code=204)
    def delete(run: str, kind: str, name: str) -> None:
        catalog.delete(f"tinker://{run}/{kind}/{name}")

    @routes.put(_CHECKPOINT + "/ttl", status_code=204)
    def set_ttl(run: str, kind: str, name: str, ttl_seconds: Annotated[int | None, Body(embed=True)] = None) -> None:
        catalog.set_ttl(f"tinker://{run}/{kind}/{name}", ttl_seconds)


def _add_downloads(routes: APIRouter, catalog: Catalog) -> None:
    secret = secrets.token_bytes(32)

    def sign(file: Path, expires: int) -> str:
        return hmac.new(secret, f"{expires} {file}".encode(), "sha256").hexdigest()

    @routes.get(_CHECKPOINT + "/external_weights_urls")
    def links(run: str, kind: str, name: str, request: Request) -> Json:
        entry = catalog.find(f"tinker://{run}/{kind}/{name}")
        entry.verified()
        expires, urls = int(time.time()) + LINK_SECONDS, {}
        for file, place in entry.files().items():
            query = {"path": entry.path, "file": file, "expires": expires, "signature": sign(place, expires)}
            urls[file] = f"{request.url_for('download')}?{urlencode(query)}"
        return {"urls": urls, "expires": _date(expires)}

    @routes.get(DOWNLOADS)
    def download(path: str, file: str, expires: int, signature: str) -> FileResponse:
        try:
            place = catalog.find(path).files().get(file)
        except InputError:
            place = None  # one answer for every fault, since the caller has shown no key
        if (
            not place
            or expires < time.time()
            or not hmac.compare_digest(signature.encode(), sign(place, expires).encode())
        ):
            raise HTTPException(403, "This link is wrong or has expired. Ask for the checkpoint's links again.")
        return FileResponse(place, media_type="application/octet-stream")


def _as_http_errors() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise HTTPException(404 if isinstance(error, MissingError) else 400, str(error)) from error


def _page(items: list[Any], limit: int, offset: int) -> tuple[list[Any], Json]:
    return items[offset : offset + limit], {"offset": offset, "limit": limit, "total_count": len(items)}


def _run(run: TrainingRun, catalog: Catalog) -> Json:
    newest = {entry.kind: entry for entry in reversed(catalog.checkpoints(run.id))}
    last = {kind: _checkpoint(entry) for kind, entry in newest.items()}
    return {
        "training_run_id": run.id,
        "base_model": run.base_model,
        "model_owner": "local",
        "is_lora": True,
        "lora_rank": run.lora["rank"],
        "last_request_time": _date(run.used),
        "last_checkpoint": last.get("weights"),
        "last_sampler_checkpoint": last.get("sampler_weights"),
        "user_metadata": run.metadata,
    }


def _checkpoint(entry: CatalogEntry) -> Json:
    return {
        "checkpoint_id": f"{entry.kind}/{entry.name}",
        "checkpoint_type": KINDS[entry.kind],
        "time": _date(entry.saved),
        "tinker_path": entry.path,
        "size_bytes": entry.size,
        "user_metadata": entry.metadata,
        "expires_at": entry.expires and _date(entry.expires),
        "base_model": entry.base_model,
    }


def _date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()
