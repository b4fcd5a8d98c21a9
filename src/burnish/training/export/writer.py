"""Writes all that a run trains to a folder, so that it loads, renders and stops as it did in training."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from burnish.chat import Chat
from burnish.chat.loading import load_processing_class
from burnish.chat.saving import encode_alike, save_stops
from burnish.data import Examples, Rows
from burnish.data.readers.rows import Row
from burnish.distributed.collectives import on_first
from burnish.distributed.world import World
from burnish.errors import InputError
from burnish.learner import Learner
from burnish.model.adapter_base import BASE, Destination
from burnish.model.load import base_model
from burnish.model.saving import save_weights
from burnish.training.checkpoint.ownership import files_in
from burnish.training.export.precision import ExportPrecision
from burnish.training.split import Split

_LOOKED_AT = 64  # sequences, spread over the data
_COLUMN = "chat_template_kwargs"


@dataclass
class ModelWriter:
    learners: Mapping[str, Learner]  # by the subfolder that each is saved in
    chat: Chat
    template_variables: dict[str, Any]  # which become the defaults of the saved template
    amend_tokenizer: Callable[[Chat, Path], None]  # for a method that saves it with other settings
    given_dtype: torch.dtype | None = None  # that the user chose for the model
    replacement: Any = None  # a model that the program has put in place of the trained one

    def __post_init__(self) -> None:
        self._precision = ExportPrecision(self.learners[""].policy, self.given_dtype)

    @property
    def model(self) -> Any:
        return self.learners[""].model if self.replacement is None else self.replacement

    def write(self, folder: Path, ranks: World, *, home: Path, optimizer: bool | None = None) -> None:
        """Write each model exactly, with the tokenizer. The files end up in or under `home`. See `Learner.save`."""
        self._write(folder, ranks, home, optimizer, {})

    def export(self, folder: Path, ranks: World, *, home: Path, save_dtype: str | None) -> None:
        """Write each model as `write` does, but in the dtype that the user wants, and report any rounding."""
        models = {name: learner.model for name, learner in self.learners.items()} | {"": self.model}
        dtypes = {
            name: self._precision.dtype_of(model, save_dtype, is_trained=model is self.learners[name].model)
            for name, model in models.items()
        }
        self._write(folder, ranks, home, None, dtypes)
        on_first(ranks, lambda: self._precision.report(self.model, dtypes[""]))

    def _write(
        self, folder: Path, ranks: World, home: Path, optimizer: bool | None, dtypes: Mapping[str, torch.dtype | None]
    ) -> None:
        shared = on_first(ranks, lambda: self._write_tokenizers(folder, home))
        for name, learner in self.learners.items():
            destination = replace(shared, dtype=dtypes.get(name))
            if name or self.replacement is None:
                learner.storage.save(folder / name, ranks, optimizer=optimizer, destination=destination)
            else:
                on_first(ranks, partial(save_weights, self.replacement, folder, destination))
            on_first(ranks, partial(save_stops, folder / name, self.chat.stop_tokens, self.chat.pad_token_id))

    def write_state(self, folder: Path, ranks: World, *, optimizer: bool) -> None:
        """Add what an exact resume needs to a folder in which a program has saved the models in its own way."""
        for name, learner in self.learners.items():
            learner.storage.save(folder / name, ranks, optimizer=optimizer, with_model=False)

    def _write_tokenizers(self, folder: Path, home: Path) -> Destination:
        places = [folder / name for name in self.learners]
        for place in places:
            self.chat.save(place)
        self.amend_tokenizer(self.chat, folder)
        has_defaults = [self.chat.save_template_variables(place, self.template_variables) for place in places]
        files = [name for name in files_in(folder) if name.partition("/")[0] not in self.learners]
        return Destination(home, files, any(has_defaults) or self._has_own_tokenizer)

    @cached_property
    def _has_own_tokenizer(self) -> bool:
        """Whether an adapter's base has a tokenizer that would give other ids."""
        if not (base := getattr(base_model(self.model), BASE, None)) or not base.name:
            return False
        try:
            theirs = load_processing_class(base.name, trust_remote_code=False, **{**base.hub, "local_files_only": True})
        except InputError:
            return False
        return not encode_alike(self.chat.processing_class, theirs)


def taught_stops(chat: Chat, examples: Examples) -> set[int]:
    """The template's stops if the rows are conversations, and eos if they are plain text."""
    count = len(examples.owners)
    seen = {token for i in range(0, count, count // _LOOKED_AT + 1) for token in examples.stored_tokens(i).tolist()}
    stops = seen & chat.stop_tokens
    return stops | chat.turn_stops if stops & chat.turn_stops else stops | {chat.eos_token_id}


def taught_variables(split: Split) -> dict[str, Any]:
    """The template's variables that the options did not set: those that reasoning needed, or that every row has."""
    shared: dict[str, Any] = {}
    for index, row in enumerate(() if split.rows.is_stream else _readable(split.rows)):
        own = row.get(_COLUMN)
        own = own if isinstance(own, dict) else {}
        shared = {k: v for k, v in own.items() if v is not None and (not index or shared.get(k) == v)}
        if not shared:
            break
    return split.chat.thinking_mode_in(message for _, message in split.examples.notices) | shared


def _readable(rows: Rows) -> Iterator[Row]:
    """The rows that can be read, in order, since reading a file by row number would first copy all of it."""
    for chunk in rows.chunks(1):
        with suppress(InputError):  # the row was dropped
            yield from chunk
