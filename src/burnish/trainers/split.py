"""A dataset with all that a trainer has prepared for it."""

from dataclasses import dataclass, field

from burnish.algorithms.precomputed import PrecomputedReference
from burnish.data import EncodeSettings, Examples, Prompts, Rows
from burnish.data.formats.file_schemas import FileSchemas
from burnish.sampling.base import BaseSampler


@dataclass(eq=False)
class Split:
    """The training rows, or one evaluation set. The fields that are not arguments are set as it is encoded."""

    rows: Rows
    title: str | None = None  # what messages call an evaluation set
    samplers: dict[str, BaseSampler] = field(default_factory=dict)
    precomputed: PrecomputedReference | None = None
    step_rows: int | None = None  # None: the trainer chooses
    effort: EncodeSettings = field(init=False)
    examples: Examples = field(init=False)
    prompts: Prompts = field(init=False)  # of a method that samples
    readable: tuple[Rows, FileSchemas] = field(init=False)  # where episodes start from rows that have answers

    @property
    def held_out(self) -> bool:
        """Whether it is evaluated: once over every row, in order, and changing nothing."""
        return self.title is not None
