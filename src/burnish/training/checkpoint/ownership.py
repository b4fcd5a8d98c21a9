"""Which files of a folder burnish wrote for which run, and how one saved model takes the place of another."""

import filecmp
import itertools
import json
import os
import re
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from burnish.distributed.collectives import on_first
from burnish.distributed.world import ALONE, World
from burnish.errors import InputError
from burnish.runtime.files import write_json
from burnish.runtime.hub import ADAPTER_CONFIG, BASE_FILE, read_base
from burnish.runtime.logs import log
from burnish.training.checkpoint.disk import Change, changing, is_locked_here, locked

MANIFEST = ".burnish-files.json"
FORMAT_VERSION = 1
_FULL = re.compile(r"(model(-\d+-of-\d+)?\.safetensors|pytorch_model(-\d+-of-\d+)?\.bin)(\.index\.json)?")
_ADAPTER = re.compile(r"adapter_model\.(safetensors|bin)")
_CARD = "README.md"
_CRITIC = "critic"
_ALWAYS_READ = (  # by loaders, with whatever model is beside them
    ADAPTER_CONFIG,
    BASE_FILE,
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "video_preprocessor_config.json",
)
_COMPANIONS = (  # of a model that no manifest lists
    *_ALWAYS_READ,
    "additional_chat_templates",
    "generation_config.json",
    "merges.txt",
    "sentencepiece.bpe.model",
    "spiece.model",
    "tekken.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "training_args.bin",
    "vocab.json",
    "vocab.txt",
)
# Users give these names to files of their own, so the contents decide.
_RECOGNISED_BY = {"config.json": rb'"model_type"', _CARD: rb"(?s)\A---.*\blibrary_name:"}


@dataclass(frozen=True)
class Written:
    """A file's entry in the manifest."""

    run: str
    is_model: bool  # whether it is a part of the saved model
    stamp: list[int]  # its size and the time of its last change, by which an edit shows

    def is_unchanged(self, path: Path) -> bool:
        return path.is_file() and not path.is_symlink() and stamp(path) == self.stamp


def stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def read_manifest(folder: Path) -> dict[str, Written]:
    """The files that burnish wrote and that are still there, by relative path. Empty if the list is unreadable."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        stored = json.loads((folder / MANIFEST).read_bytes())
        if stored["format_version"] == FORMAT_VERSION:
            inside = (name for name in stored["files"] if (folder / name).resolve().is_relative_to(folder.resolve()))
            return {name: Written(**stored["files"][name]) for name in inside if (folder / name).is_file()}
    return {}


def write_manifest(folder: Path, files: dict[str, Written]) -> None:
    stored = {"format_version": FORMAT_VERSION, "files": {name: asdict(files[name]) for name in sorted(files)}}
    write_json(folder / MANIFEST, stored, indent=1)


def files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not _is_folder(path))


def in_the_way(folder: Path, name: str) -> str | None:
    """What must leave before a file can be put at this relative path."""
    for part in reversed(Path(name).parents[:-1]):
        if os.path.lexists(folder / part) and not _is_folder(folder / part):
            return part.as_posix()
    return name if os.path.lexists(folder / name) else None


def are_equal(one: Path, other: Path) -> bool:
    return one.is_file() and other.is_file() and not one.is_symlink() and filecmp.cmp(one, other, shallow=False)


def earlier_run(folder: Path) -> Path:
    """A new place for what another run left."""
    return next(path for n in itertools.count(1) if not os.path.lexists(path := folder / f"earlier-run-{n}"))


def set_aside(folder: Path, names: Collection[str]) -> Path:
    """A place with room for these files of the user's."""
    places = (f"set-aside-{n}" for n in itertools.count(1))
    return folder / next(place for place in places if not any(in_the_way(folder, f"{place}/{n}") for n in names))


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def saved_model(folder: Path) -> list[str]:
    """The names that make up the model at the top of `folder`, its weights first. Empty if there are no weights."""
    names = _weights(folder)
    listed = {name: file for name, file in read_manifest(folder).items() if file.is_model}
    if listed.keys() & set(names):
        return names + [n for n in listed if n not in names and (n != _CARD or listed[n].is_unchanged(folder / n))]
    if names:
        names += [name for name in _COMPANIONS if (folder / name).exists()]
        for name, pattern in _RECOGNISED_BY.items():
            if (folder / name).is_file() and re.search(pattern, (folder / name).read_bytes()):
                names.append(name)
        if critic := saved_model(folder / _CRITIC):
            alone = {path.name for path in (folder / _CRITIC).iterdir()} == set(critic)
            names += [_CRITIC] if alone or (folder / _CRITIC).is_symlink() else [f"{_CRITIC}/{name}" for name in critic]
    return names


def earlier_files(folder: Path, run: str, *, predates_manifest: bool) -> tuple[list[str], list[str]]:
    """The model that burnish saved at the top of `folder`, and the other files that runs before `run` published.

    Weights that burnish did not write keep all that they are loaded with. If the folder's last run `predates_manifest`,
    there is no telling, and any model is taken for that run's.
    """
    files = {name: file for name, file in read_manifest(folder).items() if file.is_unchanged(folder / name)}
    others = [name for name, file in files.items() if file.run != run]
    weights = _weights(folder)
    if predates_manifest or files.keys() >= set(weights):
        return saved_model(folder), others
    adapter = list(filter(_ADAPTER.fullmatch, weights))
    has_own_adapter = adapter and files.keys() >= set(adapter)
    model = [name for name in (*adapter, ADAPTER_CONFIG, BASE_FILE) if name in files] if has_own_adapter else []
    return model, [name for name in others if name == _CARD or not files[name].is_model]


def has_full_weights(names: Collection[str]) -> bool:
    return any(map(_FULL.fullmatch, names))


def publish(folder: Path, write: Callable[[Path], None], world: World = ALONE, *, run: str = "") -> None:
    """Put into `folder` what `write` saves into the empty folder that it is given. A model takes another's place.

    Only what the same `run` wrote is deleted, and anything else in the way is moved aside. The old weights leave first
    and the new ones arrive last, so that no mixture of the two models ever loads.
    """
    with ExitStack() as lock, changing(folder, world) as change:
        is_free = on_first(world, lambda: is_locked_here(folder) or lock.enter_context(locked(folder)))
        write(change.staged)
        elsewhere = on_first(world, lambda: _replace(change, run) if is_free else _divert(change))
    if elsewhere:
        raise InputError(f"Another run is using {folder}, so this one's files were saved in {elsewhere} instead.")


def adopt(folder: Path, run: str) -> None:
    """Have `run`, which goes on with the one that wrote to the folder, count those files as its own."""
    if files := read_manifest(folder):
        with changing(folder) as change:
            write_manifest(change.staged, {name: replace(file, run=run) for name, file in files.items()})
            change.install(MANIFEST)


def _divert(change: Change) -> Path:
    place = earlier_run(change.folder)
    change.renames.append((change.staged, place))
    return place


def _replace(change: Change, run: str) -> None:
    folder, staged, files = change.folder, change.staged, read_manifest(change.folder)
    weights = _weights(staged)
    new = [*(name for name in files_in(staged) if name not in weights), *reversed(weights)]
    old = [name for name in saved_model(folder) if name != _CARD] if weights else []
    if _is_base_of(staged, folder):
        old = [name for name in old if _ADAPTER.fullmatch(name) or name == BASE_FILE]
    elif weights:
        old += [name for name in _ALWAYS_READ if (folder / name).exists()]
    leaving = dict.fromkeys(filter(None, (*old, *(in_the_way(folder, name) for name in new))))

    def is_spare(name: str) -> bool:
        is_own = name in files and files[name].run == run and files[name].is_unchanged(folder / name)
        return is_own or (name not in old and are_equal(folder / name, staged / name))

    kept = [name for name in leaving if not is_spare(name)]
    is_model = bool(set(kept) & set(_weights(folder)))
    aside = earlier_run(folder) if is_model else set_aside(folder, kept)
    if kept:
        what = "The model that was there" if is_model else ", ".join(kept)
        log.warning("This run did not write all that is in its way in %s. %s moved to %s.", folder, what, aside)
    for name in leaving:
        change.move(name, aside) if name in kept else change.remove(name)
    files = {name: file for name, file in files.items() if name not in leaving}
    files |= {name: Written(run, bool(weights) or name == _CARD, stamp(staged / name)) for name in new}
    write_manifest(staged, files)
    change.install(MANIFEST)
    change.renames.extend((staged / name, folder / name) for name in new)


def _weights(folder: Path) -> list[str]:
    """The weight files, in the order to remove them: an index before its shards, and a base before its adapter."""
    names = sorted(path.name for path in folder.glob("*") if path.is_file())
    full = sorted(filter(_FULL.fullmatch, names), key=lambda name: "-of-" in name)
    return [*full, *filter(_ADAPTER.fullmatch, names)]


def _is_base_of(adapter: Path, folder: Path) -> bool:
    base = read_base(str(adapter))["weights"]
    return bool(base) and Path(base).resolve() == folder.resolve()
