"""The engine's loop, which joins the scheduler, the cache and the model runner."""

import torch

from burnish.errors import InputError
from burnish.model.hardware import reclaim_memory, register_holder
from burnish.model.memory.limits import DEVICES, EngineLimits
from burnish.model.policy import Policy
from burnish.sampling.engine.decode import PendingTokens
from burnish.sampling.engine.kv_cache import CacheBudget, KVCache, Stage
from burnish.sampling.engine.model_runner import ModelRunner
from burnish.sampling.engine.pages import PagePool, pages_for
from burnish.sampling.engine.scheduler import Scheduler
from burnish.sampling.request import Request, RequestQueue, SamplerStats, warn_short_of_memory

_STEPS_PER_ADVANCE = 16


class Engine:
    """Decodes requests in a batch that they join and leave at any step, for a model that supports a paged cache."""

    def __init__(
        self, policy: Policy, waiting: RequestQueue, stats: SamplerStats, limits: EngineLimits | None = None
    ) -> None:
        self._policy, self._waiting, self._stats = policy, waiting, stats
        self._limits = limits or DEVICES[policy.device.type].engine
        self._cache = KVCache(policy.capabilities.attention, policy.device)
        self._budget = CacheBudget(policy, self._cache, self._limits)
        self._runner = ModelRunner(policy, self._cache, self._limits, stats)
        self._scheduler: Scheduler | None = None  # exists only while the cache holds something
        self._pending: PendingTokens | None = None
        self._stage: Stage = "cache"
        self._weights: object = None  # which the cache was computed with
        self._usual_pages = 0  # what the cache last grew to, so that the next rollout allocates it at once

    def check(self, request: Request) -> None:
        """Refuse a request that cannot fit. One that may stop early is refused only if it does outgrow the memory."""
        length = len(request.prompt.tokens) + (1 if request.params.can_stop else request.limit)
        if not self._has_memory_for(pages_for(length)):
            raise InputError(self._budget.refusal(request, length))

    @torch.inference_mode()
    def advance(self, *, keep: bool) -> None:
        """Decode a few tokens, but no further than the end of a request that somebody may want to continue."""
        register_holder(self)
        try:
            with self._runner.running():
                self._follow_weights()
                self._run(keep)
            return
        except torch.OutOfMemoryError:
            if self._scheduler is None:
                raise InputError("There is no memory left to sample in. Train an adapter with peft_config.") from None
        except BaseException:
            self.release()  # a pass that broke off has left published pages unwritten
            raise
        self._lower_limits(self._scheduler)  # outside the handler, whose traceback holds the failed pass's tensors

    def release(self) -> None:
        self._drop_cache()
        self._budget.reset()

    def release_for_training(self) -> None:
        if self._budget.hinders_training:
            self._deliver()
            self.release()

    def _run(self, keep: bool) -> None:
        budget = self._budget
        if self._scheduler is None:
            pages = PagePool(budget.page_limit())
            self._scheduler = Scheduler(self._waiting, pages, budget.limits.max_rows, self._make_room, self._stats)
        scheduler = self._scheduler
        scheduler.keep = keep
        for _ in range(max(1, _STEPS_PER_ADVANCE // self._limits.steps_per_launch)):
            finished = self._step(scheduler)
            if any(request.error for request in finished):  # its pages may hold NaN, which no later request must meet
                self._drop_cache()
                return
            if not (scheduler.running or self._waiting):  # whoever comes next starts with the full limits
                budget.reset()
                scheduler.max_rows = budget.limits.max_rows
                scheduler.pages.limit = max(scheduler.pages.limit, budget.page_limit())
                return
            if finished and keep:
                return

    def _step(self, scheduler: Scheduler) -> list[Request]:
        """Start what fits, launch decoding steps, and read earlier ones. Returns the requests that have finished."""
        given_up = scheduler.retire()
        prefills = scheduler.admit()
        self._update_cache(scheduler)
        self._stage = "prefill"
        self._runner.prefill(prefills, self._budget.limits.prefill_tokens)
        rows = scheduler.reserve(self._limits.steps_per_launch)
        self._update_cache(scheduler)
        self._stage = "decode"
        launched = self._runner.decode(rows, self._pending) if rows else None
        self._deliver()
        self._pending = launched
        # The tokens to penalise are listed on the host, which must therefore have them all before the next launch.
        penalised = (scheduled.request.params.repetition_penalty != 1 for scheduled in scheduler.running)
        if not self._limits.lookahead or any(penalised):
            self._deliver()
        return given_up + scheduler.retire()

    def _deliver(self) -> None:
        if (pending := self._pending) is not None:
            self._pending = None
            pending.deliver()

    def _update_cache(self, scheduler: Scheduler) -> None:
        """Make the scheduler's page copies, after growing a full cache by half, or by what its requests could use."""
        self._stage, pages = "cache", scheduler.pages
        if pages.size > self._cache.num_pages:
            usable = sum(pages_for(scheduled.remaining) + 1 for scheduled in scheduler.running)
            more = min(pages.size // 2, max(usable, pages.size // 16))  # each growth copies the cache
            self._cache.grow(min(max(pages.size + more, self._usual_pages), pages.limit))
        self._cache.copy_pages(scheduler.take_copies())

    def _drop_cache(self) -> None:
        """Free the cache. Unfinished requests return to the queue, and are computed again from their tokens."""
        if (scheduler := self._scheduler) is not None:
            for scheduled in reversed(scheduler.running.copy()):
                scheduler.preempt(scheduled)
            self._usual_pages = scheduler.pages.size
        self._scheduler = self._pending = None
        was_large = self._budget.hinders_training
        self._cache.free()
        if was_large:  # or the optimizer's state would settle in the middle of the blocks that the next cache needs
            torch.cuda.empty_cache()

    def _follow_weights(self) -> None:
        """Drop what older weights have computed, so that each logprob is exactly that of one version."""
        weights = self._policy.version, self._policy.weights.changes, self._runner.adapter_settings
        if weights != self._weights:
            self._deliver()
            self.release()
            self._runner.follow_weights()
            self._weights = weights

    def _has_memory_for(self, num_pages: int) -> bool:
        if num_pages > self._budget.most_pages():
            reclaim_memory(besides=self)
            return num_pages <= self._budget.most_pages()
        return True

    def _make_room(self, request: Request, num_pages: int) -> None:
        assert self._scheduler is not None
        if self._has_memory_for(num_pages):
            self._scheduler.pages.limit = self._budget.limit_for(num_pages)
        else:
            request.fail(self._budget.refusal(request, len(request.text.tokens)))

    def _lower_limits(self, scheduler: Scheduler) -> None:
        """When memory runs out, set all requests aside to go on within lower limits, or refuse one that is alone."""
        warn_short_of_memory()
        running = scheduler.running
        if len(running) == 1 and self._budget.is_exhausted(self._stage, len(running[0].pages)):
            request = running[0].request
            request.fail(self._budget.refusal(request, len(request.text.tokens), ran_out=True))
            self.release()
        else:
            self._budget.shrink(self._stage, scheduler.pages.limit)
            self._drop_cache()
