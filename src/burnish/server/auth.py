"""Checks each request's API key before its body is read, and then limits the size of that body."""

import hmac
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from burnish.server.settings import Refusal, is_loopback

HEAD_BYTES = 512  # bytes of an oversized body, enough to tell whose it is


@dataclass
class AuthMiddleware:
    app: ASGIApp
    key: str | None = field(repr=False)
    open_paths: Collection[str]  # which anyone may GET, and which read no body
    max_bytes: int
    on_oversized: Callable[[bytes, Refusal], None]  # given the body's first bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] == "GET" and scope["path"] in self.open_paths:
            await self.app(scope, receive, send)
            return
        request = Request(scope, receive)
        try:
            self._authenticate(request.headers)
            unread = [await self._body(request)]
        except Refusal as refusal:
            await JSONResponse({"detail": str(refusal)}, refusal.status)(scope, receive, send)
            return
        except ClientDisconnect:
            return

        async def replay() -> Message:
            return {"type": "http.request", "body": unread.pop()} if unread else await receive()

        await self.app(scope, replay, send)

    def _authenticate(self, headers: Headers) -> None:
        given = headers.get("x-api-key")
        if self.key is not None:
            if not hmac.compare_digest((given or "").encode("latin-1"), self.key.encode()):
                raise Refusal(401, "The key is wrong or missing. Set TINKER_API_KEY to the key that the server has.")
            return
        # A web page can add the header only after a CORS preflight, which is refused here, or by pointing a name
        # of its own at this address, which shows in Host.
        host = headers.get("host", "")
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if "origin" in headers or not is_loopback(name):
            raise Refusal(403, "Without a key, this server answers only programs that call it by a loopback address.")
        if given is None:
            raise Refusal(401, "The header X-API-Key is missing. This server has no key, so any value will do.")

    async def _body(self, request: Request) -> bytes:
        """Read the body. One that is too long is still read to its end, or the SDK would send it again."""
        chunks, size, head = list[bytes](), 0, b""
        async for chunk in request.stream():
            size += len(chunk)
            head += chunk[: HEAD_BYTES - len(head)]
            if size <= self.max_bytes:
                chunks.append(chunk)
        if size > self.max_bytes:
            refusal = Refusal(
                413, f"The request has {size} bytes, and this server allows {self.max_bytes} (--max_request_bytes)."
            )
            self.on_oversized(head, refusal)
            raise refusal
        return b"".join(chunks)
