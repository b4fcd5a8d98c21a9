"""Talks to one vLLM server over HTTP, and writes and reads the bodies of its `/inference/v1/generate` route."""

import asyncio
import json
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

import aiohttp
import numpy as np

from burnish.errors import InputError, first_line
from burnish.runtime.records import Json
from burnish.runtime.urls import split_address
from burnish.sampling.params import SamplingParams
from burnish.sequence import Completion, FinishReason, FloatArray, IntArray

_CONNECT_SECONDS = 30
_IDLE_SECONDS = 2  # under the 5 after which the server closes a connection, perhaps just as it is used again
_BUSY = (408, 429)
_QUOTED = 400  # characters of a server's message
ROUTE = "/inference/v1/generate"
_TEMPERATURES = (0.01, 2.0)  # vLLM refuses a higher one, and silently raises a lower one
_FLOOR = -9999.0  # what it reports in place of NaN
_ROUNDING = 1e-3
_UNFINISHED = "burnish-unfinished"
_RESUME_SECONDS = 30


class ServerError(Exception):
    """A server was unreachable, timed out, or answered with 5xx or nonsense. Trying again, or elsewhere, may help."""


class WorkerError(ServerError):
    """The server's workers objected to a command, such as one to load weights. The server itself is sound."""


class RefusedError(Exception):
    """A 4xx reply, with the server's own message."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class NoRoomError(Exception):
    """The server's context ended before the limit did."""


class Server:
    """The HTTP connection to one server. All its calls belong on one event loop."""

    def __init__(self, address: str) -> None:
        self.url, self._authorization = split_address(address)  # the url holds no credentials, so it is safe to print
        self._session: aiohttp.ClientSession | None = None

    async def call(
        self,
        route: str,
        body: Json | None = None,
        *,
        method: str = "POST",
        params: dict[str, str] | None = None,
        seconds: float | None = None,
    ) -> Any:
        """Return the reply's JSON, or its text if it is not marked as JSON. Without `seconds` it may take any time."""
        timeout = aiohttp.ClientTimeout(total=seconds, sock_connect=_CONNECT_SECONDS)
        # After a 500, vLLM drops the connection without saying so, and the next command would find it broken.
        headers = None if route.startswith("/inference/") else {"Connection": "close"}
        try:
            async with self._connected().request(
                method,
                self.url + route,
                json=body,
                params=params,
                headers=headers,
                timeout=timeout,
                allow_redirects=False,
            ) as response:
                status, is_json = response.status, response.content_type == "application/json"
                text = (await response.read()).decode(errors="replace")
        except TimeoutError:
            raise ServerError(f"it did not answer {route} in time") from None
        except aiohttp.ClientConnectorError as error:
            code = error.errno or 0
            reason = os.strerror(code) if code > 1 else error.strerror or type(error).__name__
            raise ServerError(f"it cannot be reached ({reason})") from None
        except (aiohttp.ClientError, OSError) as error:  # not chained: these errors carry the request's headers
            raise ServerError(f"its connection broke ({type(error).__name__})") from None
        if status >= 500 or status in _BUSY:
            reason = _message(text) or "no reason given"
            kind = WorkerError if "collective_rpc method failed" in reason else ServerError
            raise kind(f"it answered {route} with {status} ({reason})")
        if status >= 300:
            raise RefusedError(status, _message(text))
        try:
            return json.loads(text) if is_json and text else text
        except ValueError:
            raise ServerError(f"its reply to {route} is not JSON") from None

    async def command(self, route: str, body: Json | None = None, **options: Any) -> Any:
        """Make a call that a correctly started server never refuses."""
        try:
            return await self.call(route, body, **options)
        except RefusedError as error:
            raise self.refusal(route, error) from None

    async def weights_label(self) -> str | None:
        """Return the label of its full weights, or None if it lacks the routes that replace them."""
        try:
            reply = await self.call("/weight_info", method="GET")
        except RefusedError as error:
            if error.status == 404:
                return None
            raise self.refusal("/weight_info", error) from None
        if not isinstance(reply, dict) or "weight_version" not in reply:
            raise ServerError("its reply to /weight_info names no version")
        return str(reply["weight_version"])

    async def require_weights_label(self) -> str:
        """Return the label of its full weights, and refuse it if it cannot replace them."""
        if (label := await self.weights_label()) is None:
            raise InputError(
                f"The server at {self.url} has no routes for replacing its weights. Start `vllm serve`, version 0.32 "
                "or later, with VLLM_SERVER_DEV_MODE=1 in its environment."
            )
        return label

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Pause the server, whose requests in flight wait. Its cache is cleared, since a reload needs that memory."""
        try:
            await self.command("/pause", params={"mode": "keep", "clear_cache": "true"})
            yield
        except BaseException:
            with suppress(ServerError, RefusedError):
                await asyncio.shield(self.call("/resume", seconds=_RESUME_SECONDS))
            raise
        await self.command("/resume")

    @asynccontextmanager
    async def replacing_weights(self, label: str) -> AsyncIterator[None]:
        """Label a change of a paused server's weights. A failure leaves a label that no run takes for its own."""
        await self.command("/update_weight_version", {"new_version": _UNFINISHED})
        yield
        # Without the first parameter, one request in flight keeps the whole cache. With it, they are computed afresh.
        everything = {"reset_running_requests": "true", "reset_external": "true"}
        if await self.command("/reset_prefix_cache", params=everything) != {"success": True}:
            raise ServerError("it could not reset its prefix cache")
        await self.command("/update_weight_version", {"new_version": label})

    def refusal(self, route: str, error: RefusedError) -> InputError:
        remedy = (
            "Set VLLM_API_KEY to its --api-key."
            if error.status == 401
            else "Check that this is the address of `vllm serve`, version 0.32 or later."
        )
        return InputError(f"The server at {self.url} refused {route} with {error.status} ({error}). {remedy}")

    def load_failure(self, error: ServerError) -> InputError:
        if "memory" in str(error):
            return InputError(
                f"The server at {self.url} has no memory to take new weights in: {error}. Restart it with a lower "
                "--gpu-memory-utilization."
            )
        return InputError(
            f"The server at {self.url} cannot load the trained model's weights: {error}. Restart it from the model "
            "that is trained, or from a saved copy if its vocabulary has been resized."
        )

    async def close(self) -> None:
        """Close the connections. A later call connects again."""
        session, self._session = self._session, None
        if session is not None:
            await session.close()

    def _connected(self) -> aiohttp.ClientSession:
        if self._session is None:
            key = os.environ.get("VLLM_API_KEY", "").strip()
            authorization = self._authorization or (key and f"Bearer {key}")
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),
                headers={"Authorization": authorization} if authorization else None,
                trust_env=False,  # the servers are private, so a proxy for the internet would not reach them
            )
        return self._session


@dataclass(frozen=True)
class GenerateRequest:
    """A request for `n` completions of one prompt."""

    tokens: IntArray
    params: SamplingParams
    limit: int
    n: int
    seed: int  # completion i gets this plus i
    vocab_size: int
    top_logprobs: int = 0  # how many tokens to give the logprobs of: the one drawn, and the likeliest others

    def body(self, adapter: str | None) -> Json:
        """Build the body with every setting, so that none comes from the server or the model's generation config."""
        params = self.params
        settings = {
            "n": self.n,
            "seed": self.seed,
            "max_tokens": self.limit,
            "min_tokens": 0,
            "temperature": float(params.temperature),
            "top_p": float(params.top_p),
            "top_k": int(params.top_k),
            "min_p": float(params.min_p or 0),
            "repetition_penalty": float(params.repetition_penalty),
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "watermarking": False,
            "stop_token_ids": sorted(map(int, params.stop_tokens)),
            "ignore_eos": True,  # the model's own stops, that is; ours still hold
            "logprobs": self.top_logprobs,
            "detokenize": False,
        }
        return {"token_ids": self.tokens.tolist(), "model": adapter, "sampling_params": settings}

    def read(self, reply: Any, adapter: str | None, version_of: Callable[[str], int]) -> list[Completion]:
        """Check a reply and return its completions. `version_of` raises for the label of weights that are not ours."""
        try:
            _require(adapter is None or reply["model"] == adapter, "is from another adapter")
            choices = sorted(reply["choices"], key=lambda choice: choice["index"])
            _require([choice["index"] for choice in choices] == list(range(self.n)), "has a wrong number of samples")
            return [self._completion(choice, version_of) for choice in choices]
        except (LookupError, TypeError, ValueError, OverflowError) as error:
            raise ServerError(f"its reply is malformed ({type(error).__name__})") from error

    def _completion(self, choice: Any, version_of: Callable[[str], int]) -> Completion:
        _require(choice["finish_reason"] != "abort", "says that the request was aborted")
        tokens = self._ids(choice["token_ids"])
        (_, version), *updates = _versions(choice["weight_versions"], len(tokens), version_of)
        logprobs, reason = _logprobs(choice, tokens), self._reason(choice, tokens)
        candidates, listed = self._likeliest(choice) if self.top_logprobs else (self._candidates(choice, tokens), None)
        # A server that is asked for ids alone sees no text, so it writes on past a stop string. The rest is dropped.
        if self.params.stop_strings and (end := self.params.stop_length(tokens.tolist())):
            tokens, logprobs, reason = tokens[:end], logprobs[:end], "stop"
            updates = [update for update in updates if update[0] < end]
            candidates = None if candidates is None else candidates[:end]
            listed = None if listed is None else listed[:end]
        return Completion(tokens, logprobs, reason, version, tuple(updates), candidates, listed)

    def _ids(self, given: Any) -> IntArray:
        ids = np.array(given)
        _require(ids.ndim == 1 and ids.dtype.kind == "i", "has no list of token ids")
        _require(0 <= ids.min() <= ids.max() < self.vocab_size, "has a token that the model lacks")
        return ids.astype(np.int64)

    def _reason(self, choice: Any, tokens: IntArray) -> FinishReason:
        stops = np.isin(tokens, list(self.params.stop_tokens))
        reason: FinishReason = "stop" if stops[-1] else "length"
        _require(len(tokens) <= self.limit and not stops[:-1].any(), "goes on past the end")
        _require(choice["finish_reason"] == reason, "ends for a reason that its tokens do not show")
        if reason == "length" and len(tokens) < self.limit:
            raise NoRoomError
        return reason

    def _likeliest(self, choice: Any) -> tuple[IntArray, FloatArray]:
        """Return the [C, K] ids and logprobs of the tokens that were asked for."""
        rows = [entry["top_logprobs"] for entry in choice["logprobs"]["content"]]
        _require(all(len(row) == self.top_logprobs for row in rows), "has a wrong number of likeliest tokens")
        logprobs = np.array([[float(each["logprob"]) for each in row] for row in rows], dtype=np.float32)
        _require((logprobs < _ROUNDING).all(), "has a logprob that no token can have")
        return self._ids([each["token_id"] for row in rows for each in row]).reshape(logprobs.shape), logprobs

    def _candidates(self, choice: Any, tokens: IntArray) -> IntArray | None:
        if (rows := choice.get("sampling_mask")) is None:
            return None
        pairs = list(zip(rows, tokens.tolist(), strict=True))
        _require(all(token in row for row, token in pairs), "has a token that its own mask rules out")
        width = max(map(len, rows))
        filled = [each for row, token in pairs for each in row + [token] * (width - len(row))]
        return self._ids(filled).reshape(len(tokens), width)


def check_temperature(temperature: float) -> None:
    low, high = _TEMPERATURES
    if temperature and not low <= temperature <= high:
        raise InputError(f"temperature={temperature} is out of a vLLM server's range: make it from {low} to {high}.")


def _message(text: str) -> str:
    """Find the message in an error's body, which vLLM's routes wrap in several ways."""
    try:
        found = json.loads(text)
    except ValueError:
        found = text
    while isinstance(found, dict) and (key := next((k for k in ("error", "message", "detail") if k in found), None)):
        found = found[key]
    return first_line(Exception(found))[:_QUOTED]


def _logprobs(choice: Any, tokens: IntArray) -> FloatArray:
    entries = choice["logprobs"]["content"]
    _require([entry["token_id"] for entry in entries] == tokens.tolist(), "has logprobs of other tokens")
    logprobs = np.array([float(entry["logprob"]) for entry in entries], dtype=np.float32)
    _require(((logprobs > _FLOOR) & (logprobs < _ROUNDING)).all(), "has a logprob that no drawn token can have")
    return logprobs


def _versions(spans: Any, length: int, version_of: Callable[[str], int]) -> list[tuple[int, int]]:
    """List each version of the weights, after the index of the first token that it wrote."""
    starts, ends = ([int(span[name]) for span in spans] for name in ("start", "end"))
    is_whole = [0, *ends] == [*starts, length] and starts == sorted(set(starts))
    _require(is_whole, "does not say which weights wrote each token")
    return [(start, version_of(span["version"])) for start, span in zip(starts, spans, strict=True)]


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise ServerError(f"its reply {fault}")
