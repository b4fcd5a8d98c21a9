"""Exports a trained model for others to load: to a folder, with a card, and to the hub.

An upload reads links to the model's own files. So training can go on meanwhile, and whatever else is in
output_dir, such as the run's record with the users' data, never leaves the machine.

The first rank does all of this. The others take part only in saving a sharded model, so that any other can be saved
from under `if trainer.is_world_process_zero()`.
"""

import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from huggingface_hub import CommitInfo
from transformers import TrainerCallback, trainer_pt_utils

from burnish.distributed.collectives import on_first, together
from burnish.distributed.world import ALONE, World, world
from burnish.errors import InputError
from burnish.learner.storage import STATE_FILE
from burnish.model.adapter_base import name_published_base
from burnish.model.load import has_adapter
from burnish.model.saving import CARD
from burnish.runtime.hub import ADAPTER_CONFIG
from burnish.runtime.logs import log, warn_once
from burnish.runtime.serialization import SHARDS_SUFFIX
from burnish.training.callbacks import Callbacks
from burnish.training.checkpoint.checkpoints import require_writable
from burnish.training.checkpoint.ownership import publish, read_manifest, saved_model
from burnish.training.checkpoint.trainer_state import write_trainer_state
from burnish.training.export.hub import Repository
from burnish.training.export.model_card import Card, hub_base, hub_name, is_ours
from burnish.training.export.writer import ModelWriter

OwnSave = Callable[[str], object]  # a program's override of save_model
_SCRATCH = ".burnish-uploading-"
_OWN_SAVE_SECONDS = 600.0  # for the other ranks to get through it, after it has failed on one


class Publisher(TrainerCallback):
    """Saves and uploads what `writer` writes. During `pushing` it is one of the callbacks, and uploads at each save.

    `card_settings` gives the options that the model card quotes.
    """

    def __init__(
        self, writer: ModelWriter, callbacks: Callbacks, method_name: str, card_settings: Callable[[], dict[str, Any]]
    ) -> None:
        self.writer, self._callbacks = writer, callbacks
        self._method_name, self._card_settings = method_name, card_settings
        self.hub_model_id: str | None = None  # as in transformers, unset while nothing has been pushed
        self.run = uuid.uuid4().hex  # marks the files that this trainer may replace
        self._described: dict[str, Any] = {}  # what create_model_card was told, for every later card
        self._queue = ThreadPoolExecutor(1)  # one thread, so that commits keep their order
        self._last: Future[CommitInfo] | None = None
        self._repository: Repository | None = None
        self._staging: Path | None = None  # the folder that an override of save_model is filling
        self._is_checkpoint = False  # whether that folder becomes a checkpoint, whose weights are never rounded

    @property
    def _output_dir(self) -> Path:
        return Path(self._callbacks.args.output_dir)

    @property
    def _savers(self) -> World:
        return world() if any(learner.policy.sharded for learner in self.writer.learners.values()) else ALONE

    @property
    def _takes_part(self) -> bool:
        return world().is_first or self._savers is not ALONE

    @property
    def _is_uploading(self) -> bool:
        return self._last is not None and not self._last.done()

    def save_model(self, folder: Path, *, may_push: bool = True) -> None:
        if self._staging and folder.absolute().is_relative_to(self._staging):
            self._write_among_others(folder)
            return
        names = self.export(folder)
        if may_push and not self._staging and self._callbacks.args.push_to_hub and world().is_first:
            self._push(folder, names, "Model save").result()

    def write_checkpoint(self, staged: Path, own_save: OwnSave | None, *, optimizer: bool) -> None:
        """Write the models and their state. Whatever `own_save` writes, the state holds the weights as trained."""
        if own_save is None:
            self.writer.write(staged, world(), home=self._output_dir, optimizer=optimizer)
            return
        with together(world(), timeout=_OWN_SAVE_SECONDS):
            self._call(own_save, staged, is_checkpoint=True)
        self.writer.write_state(staged, world(), optimizer=optimizer)

    def _call(self, own_save: OwnSave, staged: Path, *, is_checkpoint: bool = False) -> None:
        self._staging, self._is_checkpoint = staged.absolute(), is_checkpoint
        try:
            own_save(str(staged))
        finally:
            self._staging = None

    def _write_among_others(self, folder: Path) -> None:
        """Write the models by way of an empty folder, so that the program's files are not taken for the tokenizer's."""
        if not self._takes_part:
            return
        with ExitStack() as stack:
            scratch = partial(tempfile.TemporaryDirectory, dir=self._staging)
            empty = Path(on_first(self._savers, lambda: stack.enter_context(scratch())))
            write = self.writer.write if self._is_checkpoint else self._write_export
            write(empty, self._savers, home=self._output_dir)
            on_first(self._savers, lambda: shutil.copytree(empty, folder, copy_function=os.replace, dirs_exist_ok=True))

    def _write_export(self, folder: Path, ranks: World, *, home: Path) -> None:
        self.writer.export(folder, ranks, home=home, save_dtype=self._callbacks.args.save_dtype)

    def export(self, folder: Path, own_save: OwnSave | None = None) -> list[str]:
        """Save the model with its card to `folder`, and return the names of what was written."""
        names: list[str] = []

        def finish(staged: Path) -> None:
            if is_ours(folder / CARD):
                (staged / CARD).write_bytes(self._card(folder))
            names.extend(path.name for path in staged.iterdir())

        def write(staged: Path) -> None:
            if own_save is None:
                self._write_export(staged, self._savers, home=folder)
            else:
                with together(self._savers, timeout=_OWN_SAVE_SECONDS):
                    self._call(own_save, staged)
            on_first(self._savers, lambda: finish(staged))

        if self._takes_part:
            on_first(self._savers, lambda: require_writable(folder))
            publish(folder, write, self._savers, run=self.run)
        elif own_save:  # it may wait for all ranks
            self._call(own_save, folder)
        return names

    def describe(self, **given: Any) -> None:
        """Remember these facts for every later card."""
        if unknown := given.keys() - {"model_name", "dataset_name", "tags"}:
            raise InputError(f"A model card takes model_name, dataset_name and tags, not {min(unknown)}.")
        self._described |= {name: value for name, value in given.items() if value is not None}

    def create_model_card(self, model_name: str | None, dataset_name: str | None, tags: str | list[str] | None) -> None:
        self.describe(model_name=model_name, dataset_name=dataset_name, tags=tags)
        if not world().is_first:
            return
        if is_ours(readme := self._output_dir / CARD):
            self._put(lambda staged: (staged / CARD).write_bytes(self._card(self._output_dir)))
        else:
            log.warning("%s was written or edited by someone else, so it stays. Remove it for a new card.", readme)

    def save_state(self) -> None:
        self._put(lambda staged: write_trainer_state(self._callbacks.state, self._callbacks.handler.callbacks, staged))

    def save_metrics(self, split: str, metrics: dict[str, float], combined: bool) -> None:
        folder, total = self._output_dir, "all_results.json"

        def write(staged: Path) -> None:
            if combined and (earlier := read_manifest(folder).get(total)) and earlier.run == self.run:
                shutil.copyfile(folder / total, staged / total)
            there = SimpleNamespace(args=SimpleNamespace(output_dir=staged), is_world_process_zero=lambda: True)
            trainer_pt_utils.save_metrics(there, split, metrics, combined)

        self._put(write)

    def push_to_hub(
        self,
        message: str | None,
        blocking: bool,
        write_card: Callable[[], None],
        own_save: OwnSave | None,
        **place: Any,
    ) -> Any:
        if self._takes_part:
            on_first(self._savers, write_card)
        names = self.export(self._output_dir, own_save)
        if not world().is_first:
            return None
        upload = self._push(self._output_dir, names, message, **place)
        return upload.result() if blocking else upload

    @contextmanager
    def pushing(self) -> Iterator[None]:
        """Upload at each save of a run, if push_to_hub is set. A repository that cannot be written is refused first."""
        if not self._callbacks.args.push_to_hub:
            yield
            return
        self.hub_model_id = on_first(world(), self._connect)
        self._callbacks.handler.add_callback(self)
        try:
            yield
        finally:
            self._callbacks.handler.remove_callback(self)
        self._wait()

    def _put(self, write: Callable[[Path], Any]) -> None:
        """Add to output_dir the files that `write` makes in the folder that it is given."""
        if world().is_first:
            require_writable(self._output_dir)
            publish(self._output_dir, write, run=self.run)

    def _connect(self) -> str:
        self._repository = self._open()
        self._wait()
        for left in self._output_dir.glob(f"{_SCRATCH}*"):  # by a run that was killed
            shutil.rmtree(left, ignore_errors=True)
        return self._repository.repo_id

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.hub_strategy == "end" or not world().is_first:
            return
        # A skipped model is soon replaced by a later one, but under all_checkpoints a skipped checkpoint is not.
        if self._is_uploading and not (args.hub_always_push or args.hub_strategy == "all_checkpoints"):
            log.info("Step %d is not pushed, since the last upload is still under way.", state.global_step)
            return
        try:
            self._push_checkpoint(state.global_step, args.hub_strategy).add_done_callback(_warn_of_failure)
        except (InputError, OSError) as error:
            log.warning("Step %d was not pushed, and training goes on. %s", state.global_step, error)

    def _push_checkpoint(self, step: int, strategy: str) -> Future[CommitInfo]:
        repository, name = self._repository, f"checkpoint-{step}"
        assert repository is not None
        checkpoint = self._output_dir / name
        message = f"Training in progress, step {step}"
        path_in_repo = {"checkpoint": "last-checkpoint", "all_checkpoints": name}.get(strategy)

        def stage(scratch: Path) -> None:
            code = [path.name for path in checkpoint.glob("*.py")]  # that of a model which brings its own
            self._stage_model(scratch / "model", checkpoint, [*saved_model(checkpoint), *code], self._output_dir)
            if path_in_repo:
                shutil.copytree(checkpoint, scratch / name, copy_function=_link)

        def send(scratch: Path) -> CommitInfo:
            commit = repository.upload_model(scratch / "model", message)
            if path_in_repo:
                commit = repository.upload_checkpoint(scratch / name, path_in_repo, f"{message}, checkpoint")
            return commit

        return self._upload(stage, send)

    def _push(self, saved: Path, names: list[str], message: str | None, **place: Any) -> Future[CommitInfo]:
        """Upload the model that has just been exported to `saved`, under these names."""

        @contextmanager
        def naming_saved_copy() -> Iterator[None]:
            try:
                yield
            except InputError as error:
                raise InputError(f"{error} The model is saved in {saved}.") from None

        def send(scratch: Path) -> CommitInfo:
            with naming_saved_copy():
                commit = repository.upload_model(scratch, message)
            log.info("Pushed the model to %s", commit.repo_url)
            return commit

        with naming_saved_copy():
            repository = self._open(**place)
        return self._upload(lambda scratch: self._stage_model(scratch, saved, names, saved), send)

    def _upload(self, stage: Callable[[Path], None], send: Callable[[Path], CommitInfo]) -> Future[CommitInfo]:
        """`stage` fills a scratch folder now, and `send` reads it in the background."""
        self._callbacks.fire("on_push_begin")
        require_writable(self._output_dir)
        scratch = tempfile.TemporaryDirectory(dir=self._output_dir, prefix=_SCRATCH, ignore_cleanup_errors=True)

        def job() -> CommitInfo:
            with scratch:
                return send(Path(scratch.name))

        try:
            stage(Path(scratch.name))
        except BaseException:
            scratch.cleanup()
            raise
        self._last = self._queue.submit(job)
        return self._last

    def _wait(self) -> None:
        if self._is_uploading:
            log.info("Waiting for the upload to finish.")
        self._queue.submit(lambda: None).result()

    def _open(self, token: str | None = None, revision: str | None = None, private: bool | None = None) -> Repository:
        model, args = self.writer.model, self._callbacks.args
        repository = Repository.open(
            args.hub_model_id or self._output_dir.resolve().name,
            token=token or args.hub_token,
            private=args.hub_private_repo if private is None else private,
            revision=revision or args.hub_revision,
        )
        self.hub_model_id = repository.repo_id
        if has_adapter(model) and not hub_base(model):
            warn_once(
                "The adapter's base is no hub model. Its local path is uploaded in adapter_config.json, and others "
                "cannot load it. `burnish merge` makes a model that needs no base."
            )
        return repository

    def _stage_model(self, staged: Path, saved: Path, names: list[str], home: Path) -> None:
        """Link those files of `saved`, and add the user's README.md from `home` or else a new card."""

        def left_out(folder: str, found: list[str]) -> set[str]:
            shards = (name for name in found if name.endswith(SHARDS_SUFFIX))
            return {CARD, STATE_FILE, *shards, *(set(found) - set(names) if Path(folder) == saved else ())}

        shutil.copytree(saved, staged, ignore=left_out, copy_function=_link, dirs_exist_ok=True)
        for adapter in staged.rglob(ADAPTER_CONFIG):
            name_published_base(adapter.parent)
        readme = home / CARD
        (staged / CARD).write_bytes(self._card(home) if is_ours(readme) else readme.read_bytes())

    def _card(self, folder: Path) -> bytes:
        described, repo_id = self._described, self.hub_model_id or self._callbacks.args.hub_model_id
        tags = described.get("tags", [])
        card = Card.of(
            self.writer.model,
            self.writer.chat,
            name=described.get("model_name") or (repo_id or folder.resolve().name).rpartition("/")[2],
            origin=f"trained with burnish's {self._method_name}",
            repo_id=repo_id,
            dataset=hub_name(described.get("dataset_name")),
            tags=(self._method_name.lower(), *([tags] if isinstance(tags, str) else tags)),
            settings={"steps": self._callbacks.state.global_step} | self._card_settings(),
        )
        return card.text().encode()


def _link(source: str, target: str) -> None:
    """Make a hard link, which outlives the checkpoint's rotation, or a copy on a file system that has none."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def _warn_of_failure(upload: Future[CommitInfo]) -> None:
    if error := upload.exception():
        log.warning("An upload failed, and training goes on. %s", error)
