"""What all methods that train on samples share: when to sample, how samples are dealt to steps, and the accounts."""

import math
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import fmean

from burnish.algorithms.base import Algorithm, Step
from burnish.algorithms.generation_schedule import GenerationSchedule
from burnish.algorithms.weighting import BatchPart, num_counted
from burnish.data import Prompts
from burnish.objectives import Loss
from burnish.objectives.reductions import Reduction
from burnish.rollouts.collector import Collected, Collector
from burnish.rollouts.prefetch import BatchRequest, RolloutPrefetcher
from burnish.runtime.serialization import State
from burnish.sequence import Episode, Sequence, Unit


@dataclass(frozen=True, kw_only=True)
class GenerationSettings:
    num_generations: int
    batch_size: int  # completions
    accumulation_steps: int
    steps_per_generation: int
    num_iterations: int
    shuffle: bool
    seed: int
    every_row: bool = False
    max_staleness: int = 0

    def single_pass(self, num_generations: int, size: int) -> "GenerationSettings":
        """For evaluation: every row once and in order, with a step for about `size` completions."""
        parts = math.ceil(max(size, num_generations) / self.batch_size)
        return replace(
            self,
            num_generations=num_generations,
            accumulation_steps=parts,
            steps_per_generation=parts,
            num_iterations=1,
            shuffle=False,
            every_row=True,
        )


class Online(Algorithm):
    """A method says how to make a generation batch from some rows, and how to weigh a step's parts of it."""

    loss: Loss
    reduction: Reduction = "sequence"
    prefetcher: RolloutPrefetcher

    def __init__(self, prompts: Prompts, collect: Collector, schedule: GenerationSettings) -> None:
        self._prompts, self._collect, self._num_generations = prompts, collect, schedule.num_generations
        self.cadence = GenerationSchedule(
            len(prompts),
            schedule.batch_size * schedule.steps_per_generation // schedule.num_generations,
            parts=schedule.steps_per_generation,
            iterations=schedule.num_iterations,
            accumulation=schedule.accumulation_steps,
            shuffle=schedule.shuffle,
            seed=schedule.seed,
            every_row=schedule.every_row,
        )
        self.prefetcher = RolloutPrefetcher(
            schedule.max_staleness, self.cadence, lambda batch: self.request(self.cadence.rows(batch))
        )
        self.steps_per_epoch = self.cadence.steps_per_epoch
        self._batch: list[Sequence] = []
        self._spent = True  # whether no later step will use it
        self._reset_accounts()

    @abstractmethod
    def generate(self, rows: list[int], episodes: list[list[Episode]]) -> list[Sequence]:
        """A generation batch from these rows' episodes, with the columns that stay fixed however often it is used."""

    @abstractmethod
    def units(self, parts: list[BatchPart]) -> list[Unit]:
        """One step's work for `loss`, with its weights."""

    def step(self, number: int) -> Step:
        self._reset_accounts()
        parts, made, num_rows = [], dict[int, Sequence](), 0
        for share in self.cadence.shares(number):
            # A run that is resumed under other options may start in the middle of a batch that it never sampled.
            if share.is_first or self._spent:
                rows, episodes = self.cadence.rows(share.batch), self._entered(self.prefetcher.take(share.batch))
                self._batch, self._spent = self.generate(rows, episodes), False
                num_rows += len(rows)
                made |= {id(sequence.tokens): sequence for sequence in self._batch}  # added columns keep the array
            parts.append(BatchPart(self._batch[share.cut(len(self._batch))], self._batch))
        units = self.units(parts)
        metrics = {name: fmean(values) for name, values in self._metrics.items()}
        groups = [[replace(e, sequence=made.get(id(e.sequence.tokens), e.sequence)) for e in g] for g in self._groups]
        self._spent = not self.cadence.reuses_after(number)
        by_token, epoch = self.reduction in ("token", "generation"), self.cadence.epoch(number)
        divisor = sum(num_counted(sequence) for part in parts for sequence in part.sequences) if by_token else None
        return Step(units, self.loss, epoch, self.num_tokens, metrics, self._seconds, groups, num_rows, divisor)

    def state_dict(self) -> State:
        return {"batch": [] if self._spent else self._batch}

    def load_state_dict(self, state: State) -> None:
        self._batch, self._spent = state["batch"], not state["batch"]

    def request(self, rows: list[int]) -> BatchRequest:
        return BatchRequest(self._collect, [self._prompts[row] for row in rows], self._num_generations)

    def sample(self, rows: list[int]) -> list[list[Episode]]:
        """A group of episodes for each of these rows, which are not among the planned ones."""
        return self._entered(self.prefetcher.collect(self.request(rows)))

    def _entered(self, collected: Collected) -> list[list[Episode]]:
        self.record(collected.metrics)
        self._seconds.update(collected.seconds)
        self.num_tokens += sum(len(episode.sequence.tokens) for group in collected.groups for episode in group)
        self._groups += collected.groups
        return collected.groups

    def record(self, metrics: Mapping[str, float]) -> None:
        """Log these with the present step. A name given several times logs its mean."""
        for name, value in metrics.items():
            self._metrics[name].append(value)

    def _reset_accounts(self) -> None:
        self._metrics: dict[str, list[float]] = defaultdict(list)
        self._seconds = Counter[str]()
        self._groups: list[list[Episode]] = []
        self.num_tokens = 0
