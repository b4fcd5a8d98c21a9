"""Replays a decoding step as one CUDA graph, so that a token costs one launch rather than a thousand."""

import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from burnish.kernels.attention import Unsupported
from burnish.kernels.selection import require_close
from burnish.sampling.engine.decode import DecodeBatch
from burnish.sampling.request import SamplerStats

Recorder = Callable[[Callable[[], Tensor]], Callable[[], Tensor]]
"""Freezes the kernels that a function launches, and the addresses they use, into a function that repeats them."""

_FEWEST_ROWS = 2  # a size of 1 would be compiled as a case of its own
_ROW_STEP = 64
_WAIT_WARNING = "called a synchronizing CUDA operation"


def graph_sizes(num_rows: int) -> list[int]:
    """List the counts of rows that have a graph, up to the first that holds this many: 2, 4, ... 64, 128, 192, ..."""
    sizes = [_FEWEST_ROWS]
    while sizes[-1] < num_rows:
        sizes.append(sizes[-1] + min(sizes[-1], _ROW_STEP))
    return sizes


class _Graph(NamedTuple):
    batch: DecodeBatch  # the tensors that it reads and writes
    replay: Callable[[], Tensor]


class Graphs:
    """One graph for each count of rows and each set of sampling features. Lengths and addresses are its data."""

    def __init__(
        self, step: Callable[[DecodeBatch], Tensor], recorder: Recorder, tolerance: float, stats: SamplerStats
    ) -> None:
        self._step, self._recorder, self._tolerance, self._stats = step, recorder, tolerance, stats
        self._graphs: dict[tuple[int, ...], _Graph] = {}

    def has(self, batch: DecodeBatch) -> bool:
        return _key(batch) in self._graphs

    def capture(self, batch: DecodeBatch) -> None:
        """Capture and check this batch, and the smaller ones that it will become. Those reuse its scratch memory."""
        torch.cuda.empty_cache()  # a capture can neither use cached blocks nor release them
        for size in reversed(graph_sizes(len(batch.token))):
            fixed = _first_rows(batch, size)
            if self.has(fixed):
                continue
            fixed.end.zero_()  # idle rows leave the cache and the batch alone, however often the step is tried
            graph = _Graph(fixed, self._recorder(partial(self._step, fixed)))
            if size == len(batch.token):
                self._check(graph, batch)
            self._graphs[_key(fixed)] = graph
            self._stats.graph_captures += 1

    def run(self, batch: DecodeBatch, steps: int) -> DecodeBatch:
        """Replay some steps. The tokens are in the batch that is returned, until the next call."""
        graph = self._graphs[_key(batch)]
        _copy(batch, into=graph.batch)
        for _ in range(steps):
            graph.replay()
        return graph.batch

    def _check(self, graph: _Graph, batch: DecodeBatch) -> None:
        """Compare a replay with a plain step. Both write only cache entries that the first real step writes again."""
        _copy(batch, into=graph.batch)
        found = graph.replay().clone()
        expected = self._step(_first_rows(batch, len(batch.token)))
        if expected.isfinite().all():
            require_close("its hidden states", found, expected, self._tolerance)


def _key(batch: DecodeBatch) -> tuple[int, ...]:
    return len(batch.token), *batch.settings.features


def _first_rows(batch: DecodeBatch, count: int) -> DecodeBatch:
    return tree_map_only(Tensor, lambda tensor: tensor[:count].clone(), batch)


def _copy(batch: DecodeBatch, *, into: DecodeBatch) -> None:
    for target, source in zip(tree_leaves(into), tree_leaves(batch), strict=True):
        if target is not None:
            target.copy_(source)


class CudaRecorder:
    """The `Recorder` of a GPU, which captures a step as a CUDA graph."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()  # graphs run one at a time, and can share their scratch memory
        self._stream = _side_stream(torch.cuda.current_device())

    def __call__(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        step()  # compiles and tunes, which cannot happen during capture
        if _waits_for_device(step):  # during a capture, that would leave the allocator and the generator unusable
            raise Unsupported("the model waits for the device in its forward pass")
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        # Not `torch.cuda.graph`, which waits for the whole device and empties the allocator's cache each time.
        with torch.cuda.stream(self._stream), _no_collection(), _own_workspace():
            graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
            try:
                output = step()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


@cache
def _side_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _waits_for_device(step: Callable[[], Tensor]) -> bool:
    """Tell whether the step waits. torch is asked to warn, not to raise, since tools on other threads may wait too."""
    waiting_threads, mode, show = set[int](), torch.cuda.get_sync_debug_mode(), warnings.showwarning

    def note(message: Warning | str, *details: Any, **more: Any) -> None:
        if _WAIT_WARNING in str(message):
            waiting_threads.add(threading.get_ident())
        else:
            show(message, *details, **more)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        warnings.filterwarnings("always", _WAIT_WARNING)
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return threading.get_ident() in waiting_threads


@contextmanager
def _own_workspace() -> Iterator[None]:
    """Have cuBLAS allocate its workspace in the graph's pool. A shared one is freed when any graph is destroyed."""
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


@contextmanager
def _no_collection() -> Iterator[None]:
    """Pause the garbage collector: it might destroy another sampler's graphs, which CUDA forbids during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
