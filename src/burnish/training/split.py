"""Datasets that are ready for a method: the training rows, and the sets that are held out for evaluation."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from burnish.chat import Chat
from burnish.data import EncodeSettings, Examples, Format, Rows
from burnish.data.readers.arrow import has_transform
from burnish.errors import InputError, SamplerLostError

_OWN = "eval_dataset"


@dataclass(frozen=True, eq=False)
class Split:
    """Rows, with how they were encoded and what became of them."""

    rows: Rows
    chat: Chat
    format: Format
    settings: EncodeSettings
    examples: Examples
    prompts: Any = None  # for a method that samples: the `PromptRow` of each example, by index
    title: str | None = None  # what messages call a held-out set
    step_rows: int | None = None  # how many held-out rows make a step. None: the method chooses

    @property
    def held_out(self) -> bool:
        """Whether it is evaluated: once over every row, in order, and changing nothing."""
        return self.settings.held_out


class EvaluationSets:
    """What `eval_dataset` holds: nothing, one dataset or a dict of them. Each is prepared once, when first needed."""

    def __init__(self, datasets: Any, prepare: Callable[[Any, str], Split]) -> None:
        self.datasets, self._prepare = datasets, prepare
        self._prepared: dict[str, tuple[Any, Split]] = {}  # by title, each with the dataset that it was made from

    @property
    def by_title(self) -> dict[str, Any]:
        return by_title(self.datasets)

    @property
    def prepared(self) -> dict[str, Split]:
        return {title: split for title, (_, split) in self._prepared.items()}

    def split(self, title: str, dataset: Any) -> Split:
        """Prepare a dataset. One of these sets is kept for the next call, and any other is not."""
        source, split = self._prepared.get(title, (None, None))
        if split and source is dataset and (split.rows.is_transformed or not has_transform(dataset)):
            return split
        with naming_errors(title):
            split = self._prepare(dataset, title)
        if self.by_title.get(title) is dataset:
            self._prepared[title] = dataset, split
        return split

    def all(self) -> list[Split]:
        return [self.split(title, dataset) for title, dataset in self.by_title.items()]

    def chosen(self, given: Any) -> list[tuple[str, Split]]:
        """The sets that `evaluate(given)` means, each after what it adds to the prefix of its metrics."""
        if isinstance(given, str) and isinstance(self.datasets, Mapping):
            if given not in self.datasets:
                raise InputError(f"eval_dataset has no set {given!r}. It has: {', '.join(map(str, self.datasets))}.")
            given = self.datasets[given]
        if not (named := _named(self.datasets if given is None else given)):
            raise InputError("There is nothing to evaluate on. Give eval_dataset to the trainer, or to evaluate().")
        titles = {id(dataset): title for title, dataset in self.by_title.items()}
        return [(suffix, self.split(titles.get(id(dataset), title), dataset)) for suffix, title, dataset in named]

    def keep(self, split: Split) -> None:
        """Take one of these sets that has been prepared already."""
        assert split.title is not None
        self._prepared[split.title] = self.by_title[split.title], split

    def forget(self) -> None:
        """Have every set prepared again."""
        self._prepared.clear()


@contextmanager
def naming_errors(title: str | None) -> Iterator[None]:
    """Put a held-out set's title on any `InputError` that is raised inside."""
    try:
        yield
    except InputError as error:
        if title is None or isinstance(error, SamplerLostError):  # which is no fault of the set
            raise
        raise InputError(f"{title}: {error}") from error.__cause__ or error


def by_title(datasets: Any) -> dict[str, Any]:
    """The datasets that this value of `eval_dataset` holds, by what messages call them."""
    return {title: dataset for _, title, dataset in _named(datasets)}


def _named(datasets: Any) -> list[tuple[str, str, Any]]:
    """Each set, after what it adds to the prefix of its metrics, and its title."""
    if isinstance(datasets, Mapping):
        return [(f"_{name}", f"{_OWN}[{name!r}]", dataset) for name, dataset in datasets.items()]
    return [] if datasets is None else [("", _OWN, datasets)]
