"""SSD (arXiv:2604.01193): fine-tune on the model's own samples, unverified."""

from collections.abc import Mapping
from statistics import fmean

from burnish.algorithms.online import GenerationSettings, Online
from burnish.algorithms.parts import BatchPart, as_units, weigh
from burnish.algorithms.staleness import StaleCorrection
from burnish.data import Prompts
from burnish.notices import warn_once
from burnish.objectives import CrossEntropy
from burnish.rollouts.episodes import Collector
from burnish.sequence import Episode, Sequence, Unit

_SHORTEST_LINE = 10  # characters


class SSD(Online):
    reduction = "token"

    def __init__(
        self,
        prompts: Prompts,
        collect: Collector,
        schedule: GenerationSettings,
        *,
        filter_empty: bool,
        correct: StaleCorrection | None,
    ) -> None:
        super().__init__(prompts, collect, schedule)
        self._filter_empty, self._correct, self.loss = filter_empty, correct, CrossEntropy()

    def generate(self, rows: list[int], episodes: list[list[Episode]]) -> list[Sequence]:
        batch = [episode.sequence for group in episodes for episode in group]
        kept = [not (self._filter_empty and _is_stub(self._collect.chat.decode(s.targets))) for s in batch]
        self.record({"ssd/active_sample_ratio": fmean(kept)})
        if not any(kept):
            warn_once(
                f"A whole batch was left out, since every sample was empty or one line of under {_SHORTEST_LINE} "
                "characters. If answers are meant to be that short, set filter_empty=False."
            )
        return [sequence.with_columns(mask=mask) for sequence, mask in zip(batch, kept, strict=True)]

    def units(self, parts: list[BatchPart]) -> list[Unit]:
        units = as_units(weigh(parts, self.reduction))
        if self._correct:
            units, metrics = self._correct(units, "prefix")
            self.record(metrics)
        return units

    def derive(self, metrics: Mapping[str, float]) -> dict[str, float]:
        return {"ssd/cross_entropy_loss": metrics["loss"]}


def _is_stub(text: str) -> bool:
    text = text.strip()
    return "\n" not in text and len(text) < _SHORTEST_LINE
