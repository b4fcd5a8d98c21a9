"""The base of the methods that train on their own samples, and its schedule of when to sample."""

import math
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from statistics import fmean

from burnish.algorithms.base import Algorithm, Step
from burnish.algorithms.old_logprobs import StaleCorrection
from burnish.algorithms.weighting import BatchPart, num_counted
from burnish.data import Order, Prompts
from burnish.learner import Learner
from burnish.objectives import Loss
from burnish.objectives.reductions import Reduction
from burnish.rollouts.collector import Collected, Collector
from burnish.rollouts.prefetch import BatchRequest, BatchSchedule, RolloutPrefetcher
from burnish.runtime.logs import log
from burnish.runtime.serialization import State
from burnish.sequence import Episode, Sequence, Unit


@dataclass(frozen=True, kw_only=True)
class GenerationSettings:
    """TRL's options for how much to sample at a time, and how often to train on it."""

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
        """Return settings for evaluation: every row once and in order, with a step for about `size` completions."""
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


@dataclass(frozen=True)
class OnlineSetup:
    """What every `Online` algorithm is given: what to sample, when, and the learner that trains on it."""

    prompts: Prompts
    learner: Learner
    collect: Collector
    generation: GenerationSettings
    correct: StaleCorrection | None  # for a loss that has no ratio


@dataclass(kw_only=True)
class Online(Algorithm):
    """Samples generation batches on schedule, and hands each step its parts of them.

    A subclass defines `make_batch`, which runs once for each batch, and `units`, which runs once for each step.
    """

    setup: OnlineSetup
    loss: Loss
    reduction: Reduction = "sequence"
    prefetcher: RolloutPrefetcher = field(init=False)

    def __post_init__(self) -> None:
        self.schedule = GenerationSchedule(len(self.setup.prompts), self.setup.generation)
        self.prefetcher = RolloutPrefetcher(
            self.setup.generation.max_staleness, self.schedule, lambda batch: self.request(self.schedule.rows(batch))
        )
        self.steps_per_epoch = self.schedule.steps_per_epoch
        self._batch: list[Sequence] = []  # the latest, while a later step will use it
        self._reset_tracking()

    @abstractmethod
    def make_batch(self, rows: list[int], episodes: list[list[Episode]]) -> list[Sequence]:
        """Turn these rows' episodes into sequences, with the columns that stay fixed however often they are used."""

    @abstractmethod
    def units(self, parts: list[BatchPart]) -> list[Unit]:
        """Weigh one step's parts of the batch, and return them as units for `loss`."""

    def step(self, number: int) -> Step:
        self._reset_tracking()
        parts, trained, num_rows = [], dict[int, Sequence](), 0
        for batch, use in self.schedule.uses(number):
            # A run that is resumed under other options may start in the middle of a batch that it never sampled.
            if use == 0 or not self._batch:
                rows, episodes = self.schedule.rows(batch), self._track(self.prefetcher.take(batch))
                self._batch = self.make_batch(rows, episodes)
                num_rows += len(rows)
                trained |= {id(sequence.tokens): sequence for sequence in self._batch}  # added columns keep the array
            parts.append(BatchPart(self.schedule.part(self._batch, use), self._batch))
        units = self.units(parts)
        metrics = {name: fmean(values) for name, values in self._metrics.items()}
        groups = [
            [replace(e, sequence=trained.get(id(e.sequence.tokens), e.sequence)) for e in g] for g in self._groups
        ]
        if not self.schedule.reuses_after(number):
            self._batch = []
        by_token, epoch = self.reduction in ("token", "generation"), self.schedule.epoch(number)
        divisor = sum(num_counted(sequence) for part in parts for sequence in part.sequences) if by_token else None
        num_tokens = sum(len(episode.sequence.tokens) for group in self._groups for episode in group)
        return Step(units, self.loss, epoch, num_tokens, metrics, self._seconds, groups, num_rows, divisor)

    def state_dict(self) -> State:
        return {"batch": self._batch}

    def load_state_dict(self, state: State) -> None:
        self._batch = state["batch"]

    def request(self, rows: list[int]) -> BatchRequest:
        setup = self.setup
        return BatchRequest(setup.collect, [setup.prompts[row] for row in rows], setup.generation.num_generations)

    def sample_spare(self, number: int) -> list[list[Episode]]:
        """Sample a batch beyond the planned ones. Such batches have their own random order, and end no epoch."""
        return self._track(self.prefetcher.collect(self.request(self.schedule.spares.batch(number))))

    def _track(self, collected: Collected) -> list[list[Episode]]:
        """Add a collected batch to the present step's metrics, and return its groups."""
        self.record(collected.metrics)
        self._seconds.update(collected.seconds)
        self._groups += collected.groups
        return collected.groups

    def record(self, metrics: Mapping[str, float]) -> None:
        """Log these with the present step. A name given several times logs its mean."""
        for name, value in metrics.items():
            self._metrics[name].append(value)

    def _reset_tracking(self) -> None:
        self._metrics: dict[str, list[float]] = defaultdict(list)
        self._seconds = Counter[str]()
        self._groups: list[list[Episode]] = []


class GenerationSchedule(BatchSchedule):
    """Says when to sample, and which samples each optimizer step trains on, by TRL's batch arithmetic.

    A generation batch is cut into `steps_per_generation` parts, and passed over `num_iterations` times. A step takes
    `accumulation_steps` parts. Rows that are too few for an epoch's last batch are left out, unless `every_row` is set.
    """

    def __init__(self, num_rows: int, settings: GenerationSettings) -> None:
        parts, accumulation, seed = settings.steps_per_generation, settings.accumulation_steps, settings.seed
        num_prompts, drop_last = settings.batch_size * parts // settings.num_generations, not settings.every_row
        if num_rows < num_prompts and drop_last:
            log.warning(f"A generation batch takes {num_prompts} prompts, but there are {num_rows}: it will use those.")
        elif (left := num_rows % num_prompts) and drop_last:
            log.info(f"Each epoch leaves out {left} of {num_rows} prompts, too few for a batch of {num_prompts}.")
        self._order = Order(
            num_rows, min(num_prompts, num_rows), seed=seed, shuffle=settings.shuffle, drop_last=drop_last, reseed=False
        )
        self.spares = Order(num_rows, self._order.batch_size, seed=seed + 1, drop_last=True, reseed=False)
        self._parts, self._uses, self._accumulation = parts, parts * settings.num_iterations, accumulation
        self._parts_per_epoch = self._order.batches_per_epoch * self._uses
        self.steps_per_epoch = math.ceil(self._parts_per_epoch / accumulation)
        self.on_policy = accumulation % self._uses == 0  # no sample outlives the weights that wrote it

    def uses(self, step: int) -> list[tuple[int, int]]:
        """Return, for each part of this step, its generation batch and how many parts of that were used before."""
        return [divmod(n, self._uses) for n in self._span(step)]

    def part(self, batch: list[Sequence], use: int) -> list[Sequence]:
        """Return the part of a generation batch that is trained on after `use` others."""
        index = use % self._parts
        return batch[len(batch) * index // self._parts : len(batch) * (index + 1) // self._parts]

    def rows(self, batch: int) -> list[int]:
        return self._order.batch(batch)

    def first_batch(self, step: int) -> int:
        return -(-self._span(step).start // self._uses)

    def steps_of(self, batch: int) -> range:
        epoch, start = divmod(batch * self._uses, self._parts_per_epoch)
        first, last = (epoch * self.steps_per_epoch + n // self._accumulation for n in (start, start + self._uses - 1))
        return range(first, last + 1)

    def reuses_after(self, step: int) -> bool:
        """Return whether the next step starts with a part of this step's generation batch."""
        return self._span(step).stop % self._uses != 0

    def epoch(self, step: int) -> float:
        return self._span(step).stop / self._parts_per_epoch

    def _span(self, step: int) -> range:
        epoch, index = divmod(step, self.steps_per_epoch)
        start = epoch * self._parts_per_epoch + index * self._accumulation
        return range(start, min(start + self._accumulation, (epoch + 1) * self._parts_per_epoch))
