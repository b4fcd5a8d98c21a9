"""The engine's loop, and its share of memory. It serves models that pass the tree checks, and knows only token ids."""

import torch

from burnish.errors import InputError
from burnish.model.hardware import free_memory
from burnish.model.policy import Policy
from burnish.model.reclaim import borrow_memory, reclaim_memory
from burnish.sampling.engine.kv_cache import KVCache
from burnish.sampling.engine.limits import LIMITS, EngineLimits
from burnish.sampling.engine.model_runner import Burst, ModelRunner
from burnish.sampling.engine.pages import PAGE_SIZE, PagePool, pages_for
from burnish.sampling.engine.scheduler import Scheduler
from burnish.sampling.request import Request, RequestQueue, SamplerStats, out_of_memory, warn_short_of_memory

_STEPS_PER_ADVANCE = 16
_FREE_SHARE = 0.85  # of the free memory, which the cache may take; the rest is for activations and graphs
_CPU_SHARE = 0.5  # of the spare memory, unless a request needs more by itself: the host has no second try
_TRAINING_SHARE = 0.3  # of the spare memory, which the cache may keep while the learner works
_FEWEST_PREFILL_TOKENS = 256


class Engine:
    def __init__(
        self, policy: Policy, waiting: RequestQueue, stats: SamplerStats, limits: EngineLimits | None = None
    ) -> None:
        self._policy, self._waiting, self._stats = policy, waiting, stats
        self._limits = limits or LIMITS[policy.device.type]
        self._cache = KVCache(policy.sites, policy.device)
        self._runner = ModelRunner(policy, self._cache, self._limits, stats)
        self._scheduler: Scheduler | None = None  # exists only while the cache holds something
        self._unread: Burst | None = None
        self._weights: object = None  # which the cache was computed with
        self._prefill_tokens = self._limits.prefill_tokens
        self._usual_pages = 0  # what the cache last grew to, so that the next rollout allocates it at once

    @property
    def fits(self) -> bool:
        return self._policy.layout != "rows"

    def check(self, request: Request) -> None:
        """A request that may stop early is refused only if it does outgrow the memory."""
        length = len(request.prompt.tokens) + (1 if request.params.can_stop else request.limit)
        if pages_for(length) < (self._scheduler.pages.limit if self._scheduler else self._page_limit()):
            return
        if pages_for(length) >= (most := self._most_pages()):
            raise InputError(self._too_long(request, length, most))

    @torch.inference_mode()
    def advance(self, *, keep: bool) -> None:
        """Decode a few tokens, but no further than the end of a request that somebody may want to continue."""
        borrow_memory(self)
        try:
            with self._runner.running():
                self._follow_weights()
                scheduler = self._scheduler = self._scheduler or self._new_scheduler(self._page_limit())
                scheduler.keep = keep
                for _ in range(max(1, _STEPS_PER_ADVANCE // self._limits.burst)):
                    finished = self._step(scheduler)
                    if (finished and keep) or not (scheduler.running or self._waiting):
                        break
            return
        except torch.OutOfMemoryError:
            if self._scheduler is None:
                raise InputError("There is no memory left to sample in. Train an adapter with peft_config.") from None
        except BaseException:
            self.release()  # a pass that broke off has left published pages unwritten
            raise
        warn_short_of_memory()
        self._take_less(self._scheduler)  # outside the handler, whose traceback holds the failed pass's tensors

    def release(self) -> None:
        if (scheduler := self._scheduler) is not None:
            for scheduled in reversed(scheduler.running.copy()):
                scheduler.preempt(scheduled)
            self._usual_pages = scheduler.pages.size
        self._scheduler = self._unread = None
        self._prefill_tokens = self._limits.prefill_tokens
        was_large = self._is_large
        self._cache.free()
        if was_large:  # or the optimizer's state would settle in the middle of the blocks that the next cache needs
            torch.cuda.empty_cache()

    def give_back(self) -> None:
        if self._is_large:
            self._read()
            self.release()

    @property
    def _is_large(self) -> bool:
        return self._cache.nbytes > max(0, _TRAINING_SHARE * self._policy.spare_memory)

    def _step(self, scheduler: Scheduler) -> bool:
        """Start what fits, launch a burst, and read one. True if a request has finished."""
        scheduler.retire()  # those that their callers have given up
        prefills = scheduler.admit()
        self._update_cache(scheduler)
        self._runner.prefill(prefills, self._prefill_tokens)
        rows = scheduler.reserve(self._limits.burst)
        self._update_cache(scheduler)
        launched = self._runner.decode(rows, self._unread) if rows else None
        self._read()
        self._unread = launched
        # The tokens to penalise are listed on the host, which must therefore have them all before the next burst.
        penalised = (scheduled.request.params.repetition_penalty != 1 for scheduled in scheduler.running)
        if not self._limits.lookahead or any(penalised):
            self._read()
        return scheduler.retire()

    def _read(self) -> None:
        if (burst := self._unread) is not None:
            self._unread = None
            burst.deliver()

    def _update_cache(self, scheduler: Scheduler) -> None:
        """The cache grows by half when it is full, up to the scheduler's limit."""
        pages, cache = scheduler.pages, self._cache
        if pages.size > cache.num_pages:
            cache.grow(min(max(pages.size * 3 // 2, self._usual_pages), pages.limit))
        cache.copy_pages(scheduler.take_copies())

    def _follow_weights(self) -> None:
        """Nothing that older weights have computed is read again, so each logprob is exactly that of one version."""
        weights = self._policy.version, self._policy.weights.changes, self._runner.adapter_settings
        if weights != self._weights:
            self._read()
            self.release()
            self._runner.follow_weights()
            self._weights = weights

    def _new_scheduler(self, max_pages: int, max_rows: int | None = None) -> Scheduler:
        rows = max_rows or self._limits.max_rows
        return Scheduler(self._waiting, PagePool(max_pages), rows, self._make_room, self._stats)

    def _page_limit(self) -> int:
        policy = self._policy
        room = _CPU_SHARE * policy.spare_memory if policy.device.type == "cpu" else self._free_bytes()
        return max(0, int(room // self._cache.page_bytes))

    def _most_pages(self) -> int:
        """What one request may take by itself, once other samplers have made way."""
        reclaim_memory(besides=self)
        return max(int(self._free_bytes() // self._cache.page_bytes), self._page_limit())

    def _free_bytes(self) -> float:
        return _FREE_SHARE * (free_memory(self._policy.device) + self._cache.nbytes)

    def _make_room(self, request: Request, num_pages: int) -> None:
        assert self._scheduler is not None
        if num_pages <= (most := self._most_pages()):
            self._scheduler.pages.limit = num_pages
        else:
            request.fail(self._too_long(request, len(request.text.tokens), most))

    def _take_less(self, scheduler: Scheduler) -> None:
        """Memory has run out. Set all requests aside, and go on with fewer rows, pages and tokens in a prefill."""
        running, num_pages, prefill_tokens = scheduler.running, self._cache.num_pages, self._prefill_tokens
        if len(running) == 1 and prefill_tokens <= _FEWEST_PREFILL_TOKENS and num_pages <= len(running[0].pages) + 2:
            request = running[0].request
            request.fail(self._too_long(request, len(request.text.tokens)))
            self.release()
            return
        max_rows = max(1, len(running) * 3 // 4)
        self.release()
        self._scheduler = self._new_scheduler(num_pages * 3 // 4, max_rows)
        self._prefill_tokens = max(prefill_tokens // 2, min(prefill_tokens, _FEWEST_PREFILL_TOKENS))

    def _too_long(self, request: Request, length: int, most_pages: int | None = None) -> str:
        """`most_pages` is None if the cache did fit, but not the forward pass beside it."""
        page_bytes = self._cache.page_bytes
        needed = f"Their keys and values take {_size(pages_for(length) * page_bytes)}"
        if most_pages is None:
            return out_of_memory(request, length, f"{needed}, which leaves too little to run the model")
        room = f"there is room for {_size(most_pages * page_bytes)}, or {max(0, most_pages - 1) * PAGE_SIZE:,} tokens"
        return out_of_memory(request, length, f"{needed}, and {room}")


def _size(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.1f} GiB" if num_bytes >= 2**30 else f"{num_bytes / 2**20:.3g} MiB"
