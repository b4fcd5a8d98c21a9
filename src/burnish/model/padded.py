"""Reads a padded batch, as a collator makes it for a model's `forward`, as the sequences that it holds."""

import math
from collections.abc import Collection, Mapping
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from burnish.errors import InputError
from burnish.sequence import IGNORED, IntArray, Media, Sequence

_TEXT_KEYS = {"input_ids", "attention_mask", "position_ids", "labels"}
# These tell kernels where packed documents start, which `position_ids` say too.
_PACKING_KEYS = {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"}
_OPTIONS = ("use_cache", "return_dict", "num_items_in_batch")  # arguments of `forward` that change no logit
_AUDIO_KEYS = ("audio", "input_features", "input_values")


class Document(NamedTuple):
    """The tokens `start:stop` of a row, which attend to each other and to no others."""

    row: int
    start: int
    stop: int


class PaddedBatch:
    """[B, T] `input_ids`, with any `attention_mask`, `position_ids`, `labels` and further inputs."""

    def __init__(self, inputs: Mapping[str, Any]) -> None:
        self.inputs = inputs
        self._inputs = {n: v for n, v in inputs.items() if not (v is None or v is False or n in _OPTIONS)}
        tokens = self._inputs.get("input_ids")
        if not torch.is_tensor(tokens) or tokens.ndim != 2 or tokens.is_floating_point() or not tokens.numel():
            raise InputError("a batch needs 'input_ids', as a tensor of integers with the shape [rows, tokens].")
        self.tokens: IntArray = _array(tokens)
        mask = self._per_token("attention_mask")
        self.visible = np.ones(self.tokens.shape, dtype=bool) if mask is None else mask != 0
        if not self.visible.any():
            raise InputError("a batch's 'attention_mask' hides every token.")
        self._positions, self.labels = self._per_token("position_ids"), self._per_token("labels")
        unread = _TEXT_KEYS if self._positions is None else _TEXT_KEYS | _PACKING_KEYS
        self.extra = {name: value for name, value in self._inputs.items() if name not in unread}

    @cached_property
    def documents(self) -> list[Document]:
        """Each row from its first visible token to its last, split where the positions start again."""
        found = []
        for row in np.flatnonzero(self.visible.any(1)).tolist():
            start, last = np.flatnonzero(self.visible[row])[[0, -1]].tolist()
            is_start = np.zeros(0) if self._positions is None else self._positions[row, start + 1 : last + 1] == 0
            edges = [start, *(start + 1 + np.flatnonzero(is_start)).tolist(), last + 1]
            found += [Document(row, *span) for span in pairwise(edges)]
        return found

    @cached_property
    def trained(self) -> NDArray[np.bool_]:
        """[B, T], true for each label that is predicted from a visible token of its own document."""
        trained = np.zeros(self.tokens.shape, dtype=bool)
        if self.labels is not None:
            trained[:, 1:] = (self.labels[:, 1:] != IGNORED) & self.visible[:, :-1]
            for row, start, _ in self.documents:
                trained[row, start] = False
        return trained

    @property
    def num_labels(self) -> int | None:
        """What transformers calls `num_items_in_batch`. It counts a label that follows padding, too."""
        labels = self._inputs.get("labels")
        return int((labels[..., 1:] != IGNORED).sum()) if torch.is_tensor(labels) else None

    @property
    def model_inputs(self) -> dict[str, Any]:
        return {name: value for name, value in self._inputs.items() if name != "labels"}

    def labelled(self) -> Self:
        """Return the batch, if it says which tokens are trained."""
        if self.labels is None or "shift_labels" in self.extra:
            raise InputError(
                "A batch needs 'labels' in the shape of its 'input_ids', not shifted, with -100 for each token that is "
                "not trained. Have data_collator return them."
            )
        return self

    def targets(self) -> Sequence:
        """Return all the targets, in the order of `sequences`, with their places in the flattened batch."""
        labels = self.labelled().labels
        assert labels is not None
        return Sequence(self.tokens.ravel(), np.flatnonzero(self.trained) - 1, labels[self.trained])

    def holds(self, parts: "list[PaddedBatch]") -> bool:
        """Tell whether these batches together have this one's sequences and, but for padding with zeros, its pixels."""
        has_same_text = self._text == [text for part in parts for text in part._text]
        return has_same_text and math.isclose(self._pixel_mass, sum(part._pixel_mass for part in parts))

    @property
    def _text(self) -> list[tuple[bytes, ...]]:
        return [(each.tokens.tobytes(), each.at.tobytes(), each.targets.tobytes()) for each in self.sequences()]

    @property
    def _pixel_mass(self) -> float:
        pixels = (value for name, value in self.extra.items() if name.startswith("pixel_values"))
        return sum(float(value.abs().sum(dtype=torch.float64)) for value in pixels if torch.is_tensor(value))

    @property
    def obstacle(self) -> str | None:
        """Why the model would not compute the same on `sequences`, or None if it would."""
        return f"the model is given {', '.join(map(repr, self.extra))}" if self.extra else self._text_obstacle

    @property
    def has_pixels(self) -> bool:
        return any(name.startswith("pixel_values") for name in self.extra)

    def sequences(self) -> list[Sequence]:
        """Return the text of each document, with its targets. A final target may itself be hidden, as a stop can be."""
        found = []
        for row, start, stop in self.documents:
            end = stop + int(self.trained[row, stop : stop + 1].sum())
            at = np.flatnonzero(self.trained[row, start + 1 : end])
            targets = at if self.labels is None else self.labels[row, start + 1 + at]
            found.append(Sequence(self.tokens[row, start:end], at, targets))
        return found

    def as_one_sequence(self, placeholders: Collection[int]) -> Sequence | None:
        """Read a batch of one row, whose further inputs are its images. None if a `Sequence` cannot hold them."""
        if self._text_obstacle or len(self.documents) != 1 or len(self.tokens) != 1:
            return None
        [sequence], offset = self.sequences(), self.documents[0].start
        if any(name.startswith(_AUDIO_KEYS) or not torch.is_tensor(value) for name, value in self.extra.items()):
            return None
        arrays = {name: _array(value) for name, value in self.extra.items()}
        types = {name: arrays.pop(name)[0, offset:] for name in self.extra if name.endswith("token_type_ids")}
        places = np.flatnonzero(np.isin(sequence.tokens, list(placeholders)))
        if not (self.has_pixels and len(places)):
            return None if arrays or any(map(np.any, types.values())) else sequence
        start, stop = int(places[0]), int(places[-1]) + 1
        is_outside = any(values[:start].any() or values[stop:].any() for values in types.values())
        if is_outside or any(a.shape[:2] == self.tokens.shape for n, a in arrays.items() if not n.startswith("pixel")):
            return None
        digest = xxhash.xxh3_128(repr({name: array.shape for name, array in arrays.items()}).encode())
        for array in arrays.values():
            digest.update(array.tobytes())
        token_inputs = {name: values[start:stop] for name, values in types.items()}
        media = Media(start, stop, digest.hexdigest(), arrays, token_inputs)
        return Sequence(sequence.tokens, sequence.at, sequence.targets, media=(media,))

    @cached_property
    def _text_obstacle(self) -> str | None:
        for name in sorted(_TEXT_KEYS & self._inputs.keys()):
            if self._per_token(name) is None:
                return f"a batch's {name!r} is not one number for each token"
        for row, start, stop in self.documents:
            if not self.visible[row, start:stop].all():
                return "an 'attention_mask' hides tokens in the middle of a row"
            if self._positions is not None and (self._positions[row, start:stop] != np.arange(stop - start)).any():
                return "a batch's 'position_ids' do not count up from 0"
        return None

    def _per_token(self, name: str) -> NDArray[Any] | None:
        value = self._inputs.get(name)
        return _array(value) if torch.is_tensor(value) and value.shape == self.tokens.shape else None


def _array(value: torch.Tensor) -> NDArray[Any]:
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
