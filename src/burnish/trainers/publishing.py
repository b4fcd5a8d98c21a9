"""Exports a trainer's model for others to load: to a folder, with a card, and to the hub.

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
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from huggingface_hub import CommitInfo
from transformers import TrainerCallback, trainer_pt_utils

from burnish.chat.loading import load_processing_class
from burnish.chat.saving import encode_alike, save_stops
from burnish.distributed.collectives import on_first
from burnish.distributed.world import ALONE, World, world
from burnish.errors import InputError
from burnish.learner.storage import STATE_FILE
from burnish.model.adapter_base import BASE, Destination, name_published_base
from burnish.model.load import base_model, has_adapter
from burnish.model.saving import CARD
from burnish.runtime.hub import ADAPTER_CONFIG
from burnish.runtime.logs import log, warn_once
from burnish.runtime.serialization import SHARDS_SUFFIX
from burnish.training.checkpoint.checkpoints import publish, require_writable
from burnish.training.checkpoint.ownership import files_in, read_manifest, saved_model
from burnish.training.checkpoint.trainer_state import write_trainer_state
from burnish.training.export.hub import Repository
from burnish.training.export.model_card import Card, hub_base, hub_name, is_ours

if TYPE_CHECKING:
    from burnish.trainers.base import BaseTrainer

_SCRATCH = ".burnish-uploading-"
_QUOTED = """learning_rate lr_scheduler_type per_device_train_batch_size gradient_accumulation_steps max_length
    loss_type beta num_generations max_completion_length temperature seed"""


class Publisher(TrainerCallback):
    """A trainer's exports. During `pushing` it is one of the run's callbacks, and uploads at each save."""

    def __init__(self, trainer: "BaseTrainer[Any]") -> None:
        self._trainer = trainer
        self.run = uuid.uuid4().hex  # marks the files that this trainer may replace
        self._described: dict[str, Any] = {}  # what create_model_card was told, for every later card
        self._queue = ThreadPoolExecutor(1)  # one thread, so that commits keep their order
        self._last: Future[CommitInfo] | None = None
        self._repository: Repository | None = None

    @property
    def _output_dir(self) -> Path:
        return Path(self._trainer.args.output_dir)

    @property
    def _savers(self) -> World:
        return world() if any(learner.policy.sharded for learner in self._trainer._learners.values()) else ALONE

    @property
    def _takes_part(self) -> bool:
        return world().is_first or self._savers is not ALONE

    @cached_property
    def has_own_tokenizer(self) -> bool:
        """Whether an adapter's base has a tokenizer that would give other ids."""
        if not (base := getattr(base_model(self._trainer.model), BASE, None)) or not base.name:
            return False
        try:
            theirs = load_processing_class(base.name, trust_remote_code=False, **{**base.hub, "local_files_only": True})
        except InputError:
            return False
        return not encode_alike(self._trainer.processing_class, theirs)

    def save_model(self, folder: Path) -> None:
        names = self._export(folder)
        if self._trainer.args.push_to_hub and world().is_first:
            self._push(folder, names, "Model save").result()

    def create_model_card(self, model_name: str | None, dataset_name: str | None, tags: str | list[str] | None) -> None:
        self.describe(model_name=model_name, dataset_name=dataset_name, tags=tags)
        if not world().is_first:
            return
        if is_ours(readme := self._output_dir / CARD):
            self.put(lambda staged: (staged / CARD).write_bytes(self._card(self._output_dir)))
        else:
            log.warning("%s was written or edited by someone else, so it stays. Remove it for a new card.", readme)

    def put(self, write: Callable[[Path], Any]) -> None:
        """Add to output_dir the files that `write` makes in the folder that it is given."""
        if world().is_first:
            require_writable(self._output_dir)
            publish(self._output_dir, write, run=self.run)

    def push_to_hub(self, message: str | None, blocking: bool, card: dict[str, Any], **place: Any) -> Any:
        self.describe(**card)
        if self._takes_part:
            on_first(self._savers, lambda: self._trainer.create_model_card(**card))  # a subclass may write its own
        names = self._export(self._output_dir)
        if not world().is_first:
            return None
        upload = self._push(self._output_dir, names, message, **place)
        return upload.result() if blocking else upload

    @contextmanager
    def pushing(self) -> Iterator[None]:
        """Around a run. With push_to_hub, a repository that cannot be written is refused before the first step."""
        if not self._trainer.args.push_to_hub:
            yield
            return
        self._trainer.hub_model_id = on_first(world(), self._connect)
        self._trainer.add_callback(self)
        try:
            yield
        finally:
            self._trainer.remove_callback(self)
        self._wait()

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
        if (
            self._last
            and not self._last.done()
            and not (args.hub_always_push or args.hub_strategy == "all_checkpoints")
        ):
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
        message, place = (
            f"Training in progress, step {step}",
            {"checkpoint": "last-checkpoint", "all_checkpoints": name},
        )

        def stage(scratch: Path) -> None:
            code = [path.name for path in checkpoint.glob("*.py")]  # that of a model which brings its own
            self._stage_model(scratch / "model", checkpoint, [*saved_model(checkpoint), *code], self._output_dir)
            if strategy in place:
                shutil.copytree(checkpoint, scratch / name, copy_function=_link)

        def send(scratch: Path) -> CommitInfo:
            commit = repository.upload_model(scratch / "model", message)
            if strategy in place:
                commit = repository.upload_checkpoint(scratch / name, place[strategy], f"{message}, checkpoint")
            return commit

        return self._upload(stage, send)

    def _push(self, saved: Path, names: list[str], message: str | None, **place: Any) -> Future[CommitInfo]:
        """Upload the model that has just been exported to `saved`, under these names."""

        @contextmanager
        def reassuring() -> Iterator[None]:
            try:
                yield
            except InputError as error:
                raise InputError(f"{error} The model is saved in {saved}.") from None

        def send(scratch: Path) -> CommitInfo:
            with reassuring():
                commit = repository.upload_model(scratch, message)
            log.info("Pushed the model to %s", commit.repo_url)
            return commit

        with reassuring():
            repository = self._open(**place)
        return self._upload(lambda scratch: self._stage_model(scratch, saved, names, saved), send)

    def _upload(self, stage: Callable[[Path], None], send: Callable[[Path], CommitInfo]) -> Future[CommitInfo]:
        """`stage` fills a scratch folder now, and `send` reads it in the background."""
        self._trainer._callbacks.fire("on_push_begin")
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
        if self._last and not self._last.done():
            log.info("Waiting for the upload to finish.")
        self._queue.submit(lambda: None).result()

    def _open(self, token: str | None = None, revision: str | None = None, private: bool | None = None) -> Repository:
        trainer, args = self._trainer, self._trainer.args
        repository = Repository.open(
            args.hub_model_id or self._output_dir.resolve().name,
            token=token or args.hub_token,
            private=args.hub_private_repo if private is None else private,
            revision=revision or args.hub_revision,
        )
        trainer.hub_model_id = repository.repo_id
        if has_adapter(trainer.model) and not hub_base(trainer.model):
            warn_once(
                "The adapter's base is no hub model. Its local path is uploaded in adapter_config.json, and others "
                "cannot load it. `burnish merge` makes a model that needs no base."
            )
        return repository

    def _export(self, folder: Path) -> list[str]:
        """Returns the names that it wrote."""
        names: list[str] = []

        def finish(staged: Path) -> None:
            if is_ours(folder / CARD):
                (staged / CARD).write_bytes(self._card(folder))
            names.extend(path.name for path in staged.iterdir())

        def write(staged: Path) -> None:
            write_models(self._trainer, staged, self._savers, home=folder)
            on_first(self._savers, lambda: finish(staged))

        if self._takes_part:
            on_first(self._savers, lambda: require_writable(folder))
            publish(folder, write, self._savers, run=self.run)
        return names

    def _stage_model(self, staged: Path, saved: Path, names: list[str], home: Path) -> None:
        """Those files of `saved`, with the user's README.md from `home` or else a card that names the repository."""

        def left_out(folder: str, found: list[str]) -> set[str]:
            shards = (name for name in found if name.endswith(SHARDS_SUFFIX))
            return {CARD, STATE_FILE, *shards, *(set(found) - set(names) if Path(folder) == saved else ())}

        shutil.copytree(saved, staged, ignore=left_out, copy_function=_link, dirs_exist_ok=True)
        for adapter in staged.rglob(ADAPTER_CONFIG):
            name_published_base(adapter.parent)
        readme = home / CARD
        (staged / CARD).write_bytes(self._card(home) if is_ours(readme) else readme.read_bytes())

    def describe(self, **given: Any) -> None:
        if unknown := given.keys() - {"model_name", "dataset_name", "tags"}:
            raise InputError(f"A model card takes model_name, dataset_name and tags, not {min(unknown)}.")
        self._described |= {name: value for name, value in given.items() if value is not None}

    def _card(self, folder: Path) -> bytes:
        trainer, args, described = self._trainer, self._trainer.args, self._described
        method = trainer._config_class.__name__.removesuffix("Config")
        tags, repo_id = described.get("tags", []), trainer.hub_model_id or args.hub_model_id
        values = {name: getattr(args, name, None) for name in _QUOTED.split()}
        values["max_length"] = args.resolve_max_length(trainer._context)
        settings = {"steps": trainer.state.global_step}
        settings |= {name: getattr(value, "value", value) for name, value in values.items() if value is not None}
        # A variable that holds text may hold anything, so only switches are quoted.
        settings |= {name: on for name, on in (args.chat_template_kwargs or {}).items() if isinstance(on, bool)}
        card = Card.of(
            trainer.model,
            trainer.chat,
            name=described.get("model_name") or (repo_id or folder.resolve().name).rpartition("/")[2],
            origin=f"trained with burnish's {method}",
            repo_id=repo_id,
            dataset=hub_name(described.get("dataset_name")),
            tags=(method.lower(), *([tags] if isinstance(tags, str) else tags)),
            settings=settings,
        )
        return card.text().encode()


def write_models(
    trainer: "BaseTrainer[Any]", folder: Path, ranks: World, *, optimizer: bool | None = None, home: Path | None = None
) -> None:
    """All that the trainer trains, each with the tokenizer. `optimizer` is as in `Learner.save`.

    `home` is the folder that the files end up in or under, if that is not output_dir.
    """
    chat, places = trainer.chat, {folder / name: learner for name, learner in trainer._learners.items()}

    def write_tokenizers() -> Destination:
        trainer._write_tokenizers(folder)
        has_defaults = [chat.save_template_variables(place, trainer._taught_variables) for place in places]
        files = [name for name in files_in(folder) if name.partition("/")[0] not in trainer._learners]
        is_own = any(has_defaults) or publisher(trainer).has_own_tokenizer
        return Destination(home or Path(trainer.args.output_dir), files, is_own)

    destination = on_first(ranks, write_tokenizers)
    for place, learner in places.items():
        learner.storage.save(place, ranks, optimizer=optimizer, destination=destination)
        on_first(ranks, partial(save_stops, place, chat.stop_tokens, chat.pad_token_id))  # into the model's own config


def _link(source: str, target: str) -> None:
    """A hard link costs nothing, and outlives the checkpoint's rotation. Not every file system has them."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def _warn_of_failure(upload: Future[CommitInfo]) -> None:
    if error := upload.exception():
        log.warning("An upload failed, and training goes on. %s", error)


def publisher(trainer: "BaseTrainer[Any]") -> Publisher:
    """The trainer's own, made at its first use."""
    if "_publisher" not in vars(trainer):
        vars(trainer)["_publisher"] = Publisher(trainer)
    return vars(trainer)["_publisher"]


def save_model(trainer: "BaseTrainer[Any]", folder: Path) -> None:
    publisher(trainer).save_model(folder.expanduser())


def save_state(self: "BaseTrainer[Any]") -> None:
    """Write `state` to trainer_state.json in output_dir."""
    publisher(self).put(lambda staged: write_trainer_state(self.state, self._callbacks.handler.callbacks, staged))


def save_metrics(self: "BaseTrainer[Any]", split: str, metrics: dict[str, float], combined: bool = True) -> None:
    """Write <split>_results.json to output_dir, and if `combined` add to this run's all_results.json."""
    folder, total = Path(self.args.output_dir), "all_results.json"

    def write(staged: Path) -> None:
        if combined and (earlier := read_manifest(folder).get(total)) and earlier.run == publisher(self).run:
            shutil.copyfile(folder / total, staged / total)
        there = SimpleNamespace(args=SimpleNamespace(output_dir=staged), is_world_process_zero=lambda: True)
        trainer_pt_utils.save_metrics(there, split, metrics, combined)

    publisher(self).put(write)


def create_model_card(
    self: "BaseTrainer[Any]",
    model_name: str | None = None,
    dataset_name: str | None = None,
    tags: str | list[str] | None = None,
) -> None:
    """Write README.md to output_dir, unless the user's own is there. Later cards keep these arguments."""
    publisher(self).create_model_card(model_name, dataset_name, tags)


def push_to_hub(
    self: "BaseTrainer[Any]",
    commit_message: str | None = "End of training",
    blocking: bool = True,
    token: str | None = None,
    revision: str | None = None,
    private: bool | None = None,
    **kwargs: Any,
) -> Any:
    """Save to output_dir, and upload the model's files. `kwargs` are `create_model_card`'s.

    Returns the `CommitInfo`, or unless `blocking` a `Future` of it. Ranks other than the first get None.
    """
    return publisher(self).push_to_hub(
        commit_message, blocking, kwargs, token=token, revision=revision, private=private
    )
