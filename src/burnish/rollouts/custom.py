"""Takes episodes from the user's `rollout_func`. Its ids are checked, and trained on as they are."""

import inspect
import reprlib
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from burnish.chat import Chat
from burnish.data import PromptRow
from burnish.errors import InputError
from burnish.rollouts.background import on_shared_loop
from burnish.rollouts.rewards import RESERVED
from burnish.rollouts.rollout import Rollout, RolloutRequest, as_completion, opening, unparsed, with_tags
from burnish.rollouts.user_functions import copied, locate_exception
from burnish.runtime.threads import waited
from burnish.sequence import Ending, Episode, Prompt, Sequence

_REQUIRED = ("prompt_ids", "completion_ids", "logprobs")
_OWN = (*_REQUIRED, "env_mask")


@dataclass(frozen=True)
class CustomRollouts:
    chat: Chat
    function: Callable[[list[Any]], Any]  # of the prompts

    def start(self, request: RolloutRequest) -> AbstractContextManager[list[Rollout]]:
        """Call the function at once, on the training thread, since it may use the model."""
        rows = [row for row in request.shard.rows for _ in range(request.n)]
        if not rows:
            return nullcontext([])
        try:
            result = self.function([copied(row.prompt) for row in rows])
            result = waited(on_shared_loop(result)) if inspect.isawaitable(result) else result
        except Exception as error:
            raise InputError(f"rollout_func raised {locate_exception(error)}. Mend it.") from error
        rollouts = []
        for row, values in zip(rows, self._per_episode(result, len(rows)), strict=True):
            try:
                rollouts.append(self._rollout(row, values, request))
            except InputError as error:
                raise InputError(f"For {row.label}, rollout_func gave {error}") from None
        return nullcontext(rollouts)

    def metrics(self, batch: list[PromptRow], episodes: list[Episode], counts: Counter[str]) -> dict[str, float]:
        return {}

    def _per_episode(self, result: Any, count: int) -> list[dict[str, Any]]:
        """Split the function's result into each episode's values. A value that is not a list is the same for all."""
        if not isinstance(result, Mapping) or not all(key in result for key in _REQUIRED):
            what = f"the keys {list(result)}" if isinstance(result, Mapping) else reprlib.repr(result)
            raise InputError(f"rollout_func returned {what}. Return a dict with {', '.join(_REQUIRED)}.")
        columns = {}
        for key, values in result.items():
            is_list = isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0
            if key in RESERVED and key not in _OWN:
                raise InputError(f"rollout_func returned {key!r}, which reward functions have already. Rename it.")
            if is_list and len(values) != count:
                raise InputError(f"rollout_func returned {len(values)} {key} for {count} prompts. Give one for each.")
            columns[key] = values if is_list else [values] * count
        return [{key: values[index] for key, values in columns.items()} for index in range(count)]

    def _rollout(self, row: PromptRow, values: dict[str, Any], request: RolloutRequest) -> Rollout:
        prompt_ids, ids = (_flat(values, key, "iu").astype(np.int64) for key in _REQUIRED[:2])
        if row.media and not np.array_equal(prompt_ids, row.tokens):
            raise InputError("prompt_ids that do not hold the row's images. Use those of trainer.chat.prompt(prompt).")
        mask = np.ones(len(ids)) if values.get("env_mask") is None else _flat(values, "env_mask", "biuf")
        if len(mask) != len(ids) or not np.isin(mask, (0, 1)).all() or not mask.any():
            raise InputError(
                f"an env_mask of {reprlib.repr(mask.tolist())}. Give 0 or 1 for each id, and at least one 1."
            )
        prompt, by_model = Prompt(prompt_ids, row.media), mask.astype(bool)
        sequence = Sequence.from_mask(prompt.then(ids).tokens, np.pad(by_model, (len(prompt_ids), 0)), row.media)
        if values["logprobs"] is not None:
            logprobs = _flat(values, "logprobs", "iuf")
            logprobs = logprobs[by_model] if len(logprobs) == len(by_model) else logprobs
            if len(logprobs) != by_model.sum() or not np.isfinite(logprobs).all():
                raise InputError(
                    f"{len(values['logprobs'])} logprobs. Give a finite one for each of its {len(by_model)} ids."
                )
            sequence = sequence.with_columns(sampler_logprobs=logprobs)
        has_stopped = any(request.params.stops_at_last(some.tolist()) for some in (ids, ids[by_model]))
        ending: Ending = "answer" if has_stopped else "length"
        if by_model.all():
            completion = as_completion(self.chat, row, ids, prompt)
        else:
            completion = self._as_one_text(row, prompt_ids, ids, by_model)
        fields = {key: value for key, value in values.items() if key not in _OWN}
        return Rollout(sequence, ending, completion, ids, request.sampler.version, fields=fields)

    def _as_one_text(self, row: PromptRow, prompt_ids: np.ndarray, ids: np.ndarray, by_model: np.ndarray) -> Any:
        """Decode several turns as one text, since parsing would end at the first stop."""
        places = np.flatnonzero(by_model)
        stops = np.flatnonzero(np.isin(ids[: places[-1]], list(self.chat.stop_tokens)))
        start = places[places > stops.max(initial=-1)][0]  # of the model's last turn
        opened = opening(self.chat, row, np.concatenate([prompt_ids, ids[:start]]))
        last = ids[start : places[-1] + 1]
        return unparsed(row, self.chat.decode(ids), opened + with_tags(self.chat, last, self.chat.decode(last)))


def _flat(values: dict[str, Any], key: str, kinds: str) -> np.ndarray:
    value = values[key]
    with suppress(ValueError):  # a ragged list
        array = np.asarray(value.tolist() if hasattr(value, "tolist") else value)
        if array.ndim == 1 and array.size and array.dtype.kind in kinds and (kinds != "iu" or array.min() >= 0):
            return array
    what = "token ids" if kinds == "iu" else "numbers"
    raise InputError(f"{reprlib.repr(value)} in {key}. Give a flat list of one or more {what}.")
