"""Saves the optimizer steps that a client has not saved itself. Everything here runs on the compute thread.

A model has at most one autosave, which expires. It is deleted sooner when a newer state of the model is saved.
"""

import secrets
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from burnish.errors import first_line
from burnish.runtime.logs import log
from burnish.server.catalog import MAX_TTL_SECONDS, Catalog, CatalogEntry, MissingError
from burnish.server.hosted_model import HostedModel
from burnish.server.settings import Limits


@dataclass
class _ModelProgress:
    hosted: HostedModel
    num_steps: int = 0
    saved_at: float = field(default_factory=time.monotonic)
    state: CatalogEntry | None = None  # the checkpoint that holds all of those steps
    autosave: CatalogEntry | None = None


class Autosaves:
    def __init__(self, catalog: Catalog, limits: Limits) -> None:
        self._catalog, self._limits = catalog, limits
        self._models: dict[str, _ModelProgress] = {}  # those that have taken a step

    def note_step(self, model_id: str, hosted: HostedModel) -> None:
        progress = self._models.setdefault(model_id, _ModelProgress(hosted))
        progress.num_steps += 1
        progress.state = None

    def note_state(self, model_id: str, path: str) -> None:
        """Record that the model's present weights and optimizer state have been saved at `path`."""
        if (progress := self._models.get(model_id)) is None:
            return
        progress.state, progress.saved_at = self._find(path), time.monotonic()
        older, progress.autosave = progress.autosave, None
        if older and self._find(older.path) == older:  # one whose expiry was changed is the client's to delete
            with suppress(MissingError):
                self._catalog.delete(older.path)

    def save_due(self) -> None:
        """Save the models whose last save is too old. This bounds what is lost to a kill or to a failed rank."""
        for model_id, progress in self._models.items():
            if time.monotonic() - progress.saved_at >= self._limits.autosave_interval:
                self._save(model_id)

    def finish(self, model_id: str) -> bool:
        """Save the model's remaining steps, and return whether it can be released without loss."""
        if model_id not in self._models:
            return True
        if (path := self._save(model_id)) is None:
            return False
        progress = self._models.pop(model_id)
        if progress.autosave:
            log.info("Its client had not saved step %d of a model, which is now in %s", progress.num_steps, path)
        return True

    def finish_all(self) -> bool:
        finished = [self.finish(model_id) for model_id in list(self._models)]
        return all(finished)

    def _save(self, model_id: str) -> str | None:
        """Return a path that holds all of the model's steps, saving if need be. A failure is logged and gives None."""
        progress = self._models[model_id]
        try:
            if progress.state and self._find(progress.state.path):
                return progress.state.path
            name = f"autosave-{progress.num_steps:06}"
            if self._find(f"tinker://{model_id}/weights/{name}"):  # the client's own
                name += f"-{secrets.token_hex(4)}"
            write = partial(progress.hosted.save, model_id, optimizer=True)
            ttl = min(self._limits.autosave_ttl, MAX_TTL_SECONDS)
            path = self._catalog.save(model_id, "weights", name, write, ttl=ttl)
            self.note_state(model_id, path)
        except Exception as error:
            log.error("Could not save step %d of the model %s: %s", progress.num_steps, model_id, first_line(error))
            return None
        progress.autosave = progress.state
        return path

    def _find(self, path: str) -> CatalogEntry | None:
        with suppress(MissingError):
            return self._catalog.find(path)
        return None
