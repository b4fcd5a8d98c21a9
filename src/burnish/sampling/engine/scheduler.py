"""Decides which requests run, and in which pages. It holds no tensors."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from burnish.model.media import identity
from burnish.sampling.engine.pages import PAGE_SIZE, PagePool, pages_for
from burnish.sampling.request import TURN, Request, RequestQueue, SamplerStats, warn_short_of_memory
from burnish.sequence import Prompt


@dataclass(eq=False)
class ScheduledRequest:
    """A running request. Its newest token is not cached: the next decoding step feeds it."""

    request: Request
    pages: list[int]
    num_cached: int  # tokens, counting those of work that has been launched but not yet read
    is_running: bool = True

    @property
    def num_sampled(self) -> int:
        """Tokens of the completion, counting those that the host has not read yet."""
        return self.num_cached + 1 - len(self.request.prompt.tokens)

    @property
    def remaining(self) -> int:
        return self.request.limit - self.num_sampled


@dataclass(frozen=True)
class Prefill:
    """The tokens of `text` from `start` to `stop` are to be computed into `pages`, which hold those before them."""

    text: Prompt
    pages: list[int]
    start: int
    stop: int


@dataclass
class _Admissions:
    prefills: list[Prefill] = field(default_factory=list)
    uncomputed: set[int] = field(default_factory=set)  # the pages that those are going to fill


@dataclass(eq=False)
class Scheduler:
    """Admits requests by the pages that they need now, and preempts the youngest when those run out.

    `make_room` is asked when a request does not fit although it is alone. It raises the limit of `pages`, or else
    fails the request.
    """

    waiting: RequestQueue
    pages: PagePool
    max_rows: int
    make_room: Callable[[Request, int], None]
    stats: SamplerStats
    running: list[ScheduledRequest] = field(default_factory=list)  # the oldest first
    keep: bool = False  # whether the pages of finished requests stay findable
    _num_running: Counter[object] = field(default_factory=Counter)  # by caller
    _copies: dict[int, int] = field(default_factory=dict)

    def admit(self) -> list[Prefill]:
        """Start waiting requests while there is room. A later prefill may read the pages of an earlier one."""
        admissions = _Admissions()
        while self.waiting and self._admit_turn(self.waiting.next_turn(self._num_running), admissions):
            pass
        return admissions.prefills

    def reserve(self, steps: int) -> list[ScheduledRequest]:
        """Reserve pages for this many steps of each request, or up to its limit, and return those that can decode."""
        for scheduled in list(self.running):
            length = scheduled.num_cached + min(steps, scheduled.remaining)
            while scheduled.is_running and self._num_missing(scheduled, length) > self.pages.num_free:
                if len(self.running) > 1:
                    warn_short_of_memory()
                    self.preempt(self._victim())
                elif not self._ensure_room(scheduled.request, pages_for(length)):
                    self.retire()
            if scheduled.is_running:
                self._grow(scheduled, length)
        # Sorted by their pages, rows that share a prefix are neighbours, and the later ones find it in fast memory.
        return sorted((scheduled for scheduled in self.running if scheduled.remaining), key=lambda row: row.pages)

    def take_copies(self) -> dict[int, int]:
        """Return the pages that must be copied before the next forward pass, as {target: source}."""
        copies, self._copies = self._copies, {}
        return copies

    def retire(self) -> list[Request]:
        """Free the pages of finished requests, and return those."""
        finished = [scheduled for scheduled in self.running if scheduled.request.done]
        for scheduled in finished:
            self._remove(scheduled, keep=self.keep)
        return [scheduled.request for scheduled in finished]

    def preempt(self, scheduled: ScheduledRequest) -> None:
        """Set a request aside. It goes on later from the tokens read so far, and from whichever of its pages last."""
        self._remove(scheduled, keep=True)
        if not scheduled.request.done:
            self.waiting.put_back(scheduled.request)
            self.stats.preemptions += 1

    def _remove(self, scheduled: ScheduledRequest, *, keep: bool) -> None:
        if keep:
            self.pages.publish(scheduled.pages, identity(scheduled.request.text)[:-1])
        self.pages.free(scheduled.pages, keep=keep)
        scheduled.is_running = False
        self.running.remove(scheduled)
        self._num_running -= Counter([scheduled.request.caller])

    def _admit_turn(self, turn: list[Request], admissions: _Admissions) -> bool:
        """Admit one caller's requests together, so that they share a prompt, and tell whether more may fit."""
        caller = turn[0].caller
        while len(self.running) + min(len(turn), self.max_rows) > self.max_rows:
            if not self._preempt_for(caller):
                return False
        for request in turn[: self.max_rows]:
            while not self._admit(request, admissions):
                if not self._preempt_for(caller):
                    return False
        return True

    def _preempt_for(self, caller: object) -> bool:
        """Make room at the cost of a caller that is more than a turn ahead, if there is one."""
        if max(self._num_running.values(), default=0) <= self._num_running[caller] + TURN:
            return False
        self.preempt(self._victim())
        return True

    def _victim(self) -> ScheduledRequest:
        """Choose the youngest request of the callers that have the most running."""
        return max(reversed(self.running), key=lambda scheduled: self._num_running[scheduled.request.caller])

    def _admit(self, request: Request, admissions: _Admissions) -> bool:
        """Start a request or fail it, and return False if it has to go on waiting."""
        text = request.text
        tokens = identity(text)[:-1]
        found, start = self._usable(text, *self.pages.find(tokens), admissions.uncomputed)
        needed = pages_for(len(tokens)) - start // PAGE_SIZE + sum(not self.pages.is_held(page) for page in found)
        # With a page to spare for each row, the next steps do not preempt the request that has just been admitted.
        if needed + len(self.running) + 1 > self.pages.num_free:
            if self.running:
                warn_short_of_memory()
                return False
            if not self._ensure_room(request, pages_for(len(text.tokens))):
                self.waiting.take(request)
                return True
        self.waiting.take(request)
        self.pages.hold(found)
        self.running.append(scheduled := ScheduledRequest(request, found, start))
        self._num_running[request.caller] += 1
        if start < len(tokens):
            self._grow(scheduled, len(tokens))
            scheduled.num_cached = len(tokens)
            self.pages.publish(scheduled.pages, tokens)
            admissions.uncomputed.update(scheduled.pages[start // PAGE_SIZE :])
            admissions.prefills.append(Prefill(text, list(scheduled.pages), start, len(tokens)))
        return True

    @staticmethod
    def _usable(text: Prompt, pages: list[int], length: int, uncomputed: set[int]) -> tuple[list[int], int]:
        """Shorten what was found in the cache until the rest of `text` can be computed after it."""
        while length and length < len(text.tokens) - 1:
            # A partly filled page is copied before the prefill, so it cannot be one that the same prefill fills.
            too_early = length % PAGE_SIZE and pages[-1] in uncomputed
            if not too_early and not any(media.start < length < media.stop for media in text.media):
                break
            pages.pop()
            length = len(pages) * PAGE_SIZE
        return pages, length

    def _ensure_room(self, request: Request, num_pages: int) -> bool:
        if num_pages > self.pages.limit:
            self.make_room(request, num_pages)
        return not request.done

    def _num_missing(self, scheduled: ScheduledRequest, length: int) -> int:
        takes_copy = self._must_copy(scheduled, length) and self.pages.is_shared(scheduled.pages[-1])
        return pages_for(length) - len(scheduled.pages) + takes_copy

    def _must_copy(self, scheduled: ScheduledRequest, length: int) -> bool:
        adds_to_last = length > scheduled.num_cached and scheduled.num_cached % PAGE_SIZE > 0
        return adds_to_last and not self.pages.is_writable(scheduled.pages[-1])

    def _grow(self, scheduled: ScheduledRequest, length: int) -> None:
        """Give a request pages that it may write its tokens to, up to this length."""
        pages = scheduled.pages
        if self._must_copy(scheduled, length):
            source = pages[-1]
            self.pages.free([source], keep=self.keep)  # first, so that with no other page left it becomes its own copy
            pages[-1] = self.pages.allocate()
            self._copies[pages[-1]] = source
        pages += [self.pages.allocate() for _ in range(pages_for(length) - len(pages))]
