"""Replays a decode step as one CUDA graph, so that a token costs one launch rather than a thousand."""

from collections.abc import Callable, Iterator
from dataclasses import is_dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from burnish.errors import first_line
from burnish.model.attention import Unsupported
from burnish.model.kernels import disagreement, tolerance
from burnish.model.layers import attached
from burnish.model.policy import Policy
from burnish.notices import log
from burnish.sampling.cache import Cache
from burnish.sampling.step import Burst, decode_step

Recorder = Callable[[Callable[[], Tensor]], Callable[[], Tensor]]
"""Freezes the kernels that a function launches, and the addresses they use, into a function that repeats them."""


@cache
def _side_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class CudaRecorder:
    def __init__(self) -> None:
        torch.cuda.empty_cache()  # a capture can neither use nor release cached blocks, nor the pools of dead graphs
        self._pool = torch.cuda.graph_pool_handle()  # graphs run one at a time, and can share their scratch memory
        self._stream = _side_stream(torch.cuda.current_device())

    def __call__(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            step()  # compiles and tunes, which cannot happen during capture
            self._stream.synchronize()
            # Not `torch.cuda.graph`: it empties the allocator's cache each time, and training would refill it.
            graph.capture_begin(pool=self._pool)
            try:
                output = step()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


class Graphs:
    """One graph for each shape of burst. Without a recorder, or after one has failed, steps simply run."""

    def __init__(self, policy: Policy, kv_cache: Cache, make_recorder: Callable[[], Recorder] | None) -> None:
        self._policy, self._make_recorder = policy, make_recorder
        self._step = partial(decode_step, policy.backbone, kv_cache)
        self._checked = False
        self.forget()

    @property
    def active(self) -> bool:
        return self._make_recorder is not None

    def forget(self) -> None:
        """The cache has moved, so every graph holds stale addresses."""
        self._graphs: dict[object, tuple[Burst, Callable[[], Tensor]]] = {}
        self._recorder: Recorder | None = None

    def run(self, burst: Burst, steps: int) -> Burst:
        """Decode `steps` tokens. They are in the burst that is returned."""
        graph = self._graph(burst)
        if graph is None:
            for _ in range(steps):
                self._step(burst)
            return burst
        fixed, replay = graph
        _copy(burst, into=fixed)
        for _ in range(steps):
            replay()
        return fixed

    def _graph(self, burst: Burst) -> tuple[Burst, Callable[[], Tensor]] | None:
        if self._make_recorder is None:
            return None
        key = (burst.extent, *(tensor.shape for tensor in _tensors(burst)))
        if key not in self._graphs:
            try:
                self._recorder = self._recorder or self._make_recorder()
                self._graphs[key] = self._record(self._recorder, burst)
            except Exception as error:  # such as a model that reads a tensor on the host
                log.warning(f"Decoding cannot be replayed as a graph, so sampling is slower: {first_line(error)}")
                self._make_recorder = None
                self.forget()
        return self._graphs.get(key)

    def _record(self, recorder: Recorder, burst: Burst) -> tuple[Burst, Callable[[], Tensor]]:
        """Trial steps write only the cache entries that the first real step writes again."""
        policy, fixed = self._policy, _clone(burst)
        with attached("forward", policy.kernels.forwards):
            replay = recorder(lambda: self._step(fixed))
        if not self._checked:
            _copy(burst, into=fixed)
            found = replay().clone()
            error = disagreement(found, self._step(_clone(burst)))
            if not error <= tolerance(policy.dtype):
                raise Unsupported(f"its hidden states are {error:.1%} off")
            self._checked = True
        return fixed, replay


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif is_dataclass(value):
        for part in vars(value).values():
            yield from _tensors(part)


def _clone(value: Any) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{name: _clone(part) for name, part in vars(value).items()})
    return value.clone() if isinstance(value, Tensor) else value


def _copy(burst: Burst, *, into: Burst) -> None:
    for target, source in zip(_tensors(into), _tensors(burst), strict=True):
        target.copy_(source)
