"""Runs each model's requests in order and at most once, and makes a batch count whole or not at all."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from burnish.errors import InputError, first_line
from burnish.server.hosted_model import HostedModel
from burnish.server.settings import Limits
from burnish.server.tinker.futures import Futures, Work

Callback = Callable[[], Awaitable[None]]  # runs in its place in the queue, and has no result for a client
T = TypeVar("T")

PART_DATUMS = 1021  # the most in a request: a prime, so that a usual batch does not end in a full one


class ModelQueue:
    """Runs the requests of one model in the order of their `seq_id`s.

    Numbers start at 1. A client goes on counting after a refusal, so a refused request uses up its number too. If a
    number does not arrive in time, the requests behind it fail, and `after_gap` runs before the next one.
    """

    def __init__(self, name: str, futures: Futures, gap_timeout: float, after_gap: Callback | None = None) -> None:
        self._name, self._futures, self._gap_timeout, self._after_gap = name, futures, gap_timeout, after_gap
        self._next = 1
        self._waiting: dict[int, Work] = {}
        self._failed: dict[int, Callback | None] = {}  # later numbers whose requests have failed already
        self._given_up = 0  # the last number that failed for want of an earlier one, until the queue has passed it
        self._last_durable = 0
        self._changed = asyncio.Event()
        self._is_closed = False

    def submit(
        self,
        seq_id: int,
        prepare: Callable[[], Work],
        request_bytes: int = 0,
        *,
        durable: bool = True,
        if_refused: Callable[[str], Awaitable[None]] | None = None,
    ) -> str:
        """Queue a request and return the id to poll, which for a repeat is the first one's.

        `prepare` may refuse the request, and `if_refused` is then called in its place, with the reason. A request is
        `durable` if what it makes is of use even after its client has gone.
        """
        if seq_id < 1:
            raise InputError(f"seq_id is {seq_id}. Number the requests of a model from 1.")
        request_id = self._id(seq_id)
        if seq_id < self._next or seq_id in self._waiting or seq_id in self._failed:
            return request_id
        self._changed.set()
        try:
            work = prepare()
            self._futures.require_room(request_bytes)
        except Exception as error:
            self._failed[seq_id] = partial(if_refused, str(error)) if if_refused else None
            self._futures.open(request_id)
            self._futures.fail(request_id, str(error))
            raise
        self._waiting[seq_id] = work
        if durable:
            self._last_durable = max(self._last_durable, seq_id)
        self._futures.open(request_id, request_bytes)
        return request_id

    def close(self) -> None:
        """Let `run` return once it has run the last durable request, or has come to a gap."""
        self._is_closed = True
        self._changed.set()

    def abandon(self, message: str) -> None:
        """Fail the requests that are waiting."""
        for seq_id in self._waiting:
            self._futures.fail(self._id(seq_id), message)
        self._failed |= dict.fromkeys(self._waiting)
        self._waiting.clear()

    async def run(self) -> None:
        while True:
            seq_id = self._next
            if self._is_closed and seq_id > self._last_durable:
                return
            if 0 < self._given_up < seq_id:
                self._given_up = 0
                if self._after_gap:
                    await self._after_gap()
            elif seq_id in self._waiting:
                self._next += 1
                await self._futures.fulfil(self._id(seq_id), self._waiting.pop(seq_id))
            elif seq_id in self._failed:
                self._next += 1
                if callback := self._failed.pop(seq_id):
                    await callback()
            elif self._is_closed:
                return
            elif not self._waiting:
                await self._until(lambda: self._waiting)
            elif seq_id <= self._given_up < min(self._waiting):  # the client has been told of the gap, and goes on
                self._next = self._given_up + 1
                self._failed = {number: callback for number, callback in self._failed.items() if number >= self._next}
            else:
                await self._await_missing(seq_id)

    async def _await_missing(self, missing: int) -> None:
        def has_come() -> bool:
            return missing in self._waiting or missing in self._failed

        try:
            async with asyncio.timeout(self._gap_timeout):
                await self._until(has_come)
        except TimeoutError:
            if not has_come():
                self._give_up(missing)

    def _give_up(self, missing: int) -> None:
        """Fail the requests behind a gap, since running them could apply an optimizer step to part of its batch."""
        self._given_up = max(self._waiting)
        self.abandon(
            f"This request was not run, since the model's earlier request with seq_id {missing} did not arrive "
            f"within {self._gap_timeout:g} seconds (--gap_timeout). The gradient since the last step is dropped. "
            "Requests sent from now on will run."
        )

    async def _until(self, condition: Callable[[], object]) -> None:
        while not (condition() or self._is_closed):
            self._changed.clear()
            await self._changed.wait()

    def _id(self, seq_id: int) -> str:
        return f"{self._name}:{seq_id}"


@dataclass(frozen=True)
class RequestPart:
    """The size of one `forward_backward` request. Bytes are counted as the SDK counts them."""

    seq_id: int
    num_datums: int
    num_bytes: int
    first_datum_bytes: int

    def continues(self, last: "RequestPart | None", limits: Limits) -> bool:
        """Return whether this is the rest of the batch that `last` belongs to.

        The SDK splits a large batch into requests and does not say so. It starts a new request only when the next datum
        would not fit, and that is how the parts are recognised.
        """
        if last is None or last.seq_id + 1 != self.seq_id:
            return False
        return last.num_datums == PART_DATUMS or last.num_bytes + self.first_datum_bytes > limits.part_bytes


class GradientAccumulator:
    """Tracks the batches that one model was sent since its last step, and undoes a batch if a part of it fails.

    All calls are made on the compute thread, in the order of the model's queue.
    """

    def __init__(self, hosted: HostedModel, model_id: str, limits: Limits) -> None:
        self._hosted, self._model_id, self._limits = hosted, model_id, limits
        self._last: RequestPart | None = None
        self._offset = 0  # of that part's first datum within its batch
        self._num_batches = 0  # whose gradients count
        self._fault: str | None = None  # why the latest batch does not count

    def add(self, part: RequestPart, run: Callable[[bool], T]) -> T:
        """Call `run`, which adds the part's gradient or raises. It is told whether the part continues a batch."""
        continues = self._enter(part)
        if continues and self._fault:
            raise InputError(
                "This request seems to be the rest of a batch that was refused. If it is a batch of its own, send it "
                f"again. The fault was: {self._fault}"
            )
        try:
            result = run(continues)
        except Exception as error:
            self._refuse(continues, first_line(error) or type(error).__name__)
            if continues and isinstance(error, InputError):
                raise InputError(
                    f"In the part of the batch that starts at its datum {self._offset}: {error} "
                    "None of the batch counts."
                ) from error
            raise
        self._num_batches += not continues
        self._fault = None
        return result

    def skip(self, part: RequestPart, fault: str) -> None:
        """Record a part that was refused as it arrived."""
        self._refuse(self._enter(part), fault)

    def clear(self) -> None:
        """Drop the gradient after requests were lost, since they may have been parts or steps."""
        self._hosted.zero_grad(self._model_id)
        self._last, self._num_batches, self._fault = None, 0, "A request did not arrive."

    def step(self, run: Callable[[], T]) -> T:
        """Call `run` to take the optimizer step, unless every batch since the last one was refused."""
        fault = None if self._num_batches else self._fault
        self._num_batches, self._fault = 0, None
        if fault:
            raise InputError(f"No step was taken, since its batch was refused: {fault}")
        return run()

    def _enter(self, part: RequestPart) -> bool:
        last, self._last = self._last, part
        continues = part.continues(last, self._limits)
        self._offset = self._offset + last.num_datums if last and continues else 0
        return continues

    def _refuse(self, continues: bool, fault: str) -> None:
        if continues and not self._fault:
            self._hosted.undo_batch(self._model_id)
            self._num_batches -= 1
        self._fault = fault
