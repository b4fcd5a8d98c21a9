"""A saved model in a folder that may hold other things: which files are its own, and how another takes its place."""

import json
import re
from collections.abc import Callable
from pathlib import Path

from burnish.agreement import on_first
from burnish.notices import log
from burnish.training.disk import Change, changing
from burnish.world import ALONE, World

_FULL = re.compile(r"(model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")
_ADAPTER = re.compile(r"adapter_model\.(safetensors|bin)")
_ADAPTER_CONFIG = "adapter_config.json"
_CARD = "README.md"
_CRITIC = "critic"
_COMPANIONS = (
    _ADAPTER_CONFIG,
    "added_tokens.json",
    "additional_chat_templates",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "sentencepiece.bpe.model",
    "special_tokens_map.json",
    "spiece.model",
    "tekken.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "training_args.bin",
    "video_preprocessor_config.json",
    "vocab.json",
    "vocab.txt",
)
# Users give these names to files of their own, so the contents decide.
_TELLTALES = {"config.json": rb'"model_type"', _CARD: rb"(?s)\A---.*\blibrary_name:"}


def saved_model(folder: Path) -> list[str]:
    """The names that make up the model at the top of `folder`, its weights first. Empty if there are no weights."""
    names = _weights(folder)
    if names:
        names += [name for name in _COMPANIONS if (folder / name).exists()]
        for name, telltale in _TELLTALES.items():
            if (folder / name).is_file() and re.search(telltale, (folder / name).read_bytes()):
                names.append(name)
        if critic := saved_model(folder / _CRITIC):
            alone = {path.name for path in (folder / _CRITIC).iterdir()} == set(critic)
            names += [_CRITIC] if alone or (folder / _CRITIC).is_symlink() else [f"{_CRITIC}/{name}" for name in critic]
    return names


def publish(folder: Path, write: Callable[[Path], None], world: World = ALONE) -> None:
    """Replace the model in `folder` with what `write` saves into the empty folder that it is given.

    The old weights leave first and the new ones arrive last, so that no mixture of the two models ever loads.
    """
    with changing(folder, world) as change:
        write(change.staged)
        on_first(world, lambda: _replace(change))


def _replace(change: Change) -> None:
    folder = change.folder
    weights = _weights(change.staged)
    others = sorted(path.name for path in change.staged.iterdir() if path.name not in weights)
    old = saved_model(folder) if weights else []
    if _is_base_of(change.staged, folder):
        old = [name for name in old if _ADAPTER.fullmatch(name)]
    if old:
        log.info("Replacing the saved model in %s.", folder)
    for name in old:
        if name not in (*others, _CARD):
            change.remove(name)
    for name in (*others, *reversed(weights)):
        if name in old or not (folder / name).is_dir() or (folder / name).is_symlink():
            change.install(name)
        else:  # a folder of the user's that has the same name keeps its other files
            for path in (change.staged / name).iterdir():
                change.install(f"{name}/{path.name}")


def _weights(folder: Path) -> list[str]:
    """In the order in which to take them away: an index before its shards, and a base before the adapter on it."""
    names = sorted(path.name for path in folder.glob("*") if path.is_file())
    full = sorted(filter(_FULL.fullmatch, names), key=lambda name: "-of-" in name)
    return [*full, *filter(_ADAPTER.fullmatch, names)]


def _is_base_of(adapter: Path, folder: Path) -> bool:
    if not (config := adapter / _ADAPTER_CONFIG).is_file():
        return False
    base = json.loads(config.read_bytes()).get("base_model_name_or_path")
    return bool(base) and Path(base).resolve() == folder.resolve()
