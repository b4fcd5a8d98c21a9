"""Records the base that an adapter is trained on, and how it differs from the model that it is named after.

Loaders take the weights, the config and the stops from the base that an adapter names, and `pipeline` takes the
tokenizer too. Where one of those would be wrong, a folder is made that has them right, and the adapter names that.
Its name holds a checksum of its contents, so that it is written once, shared by all saves, and never replaced.
"""

import copy
import json
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import transformers
import xxhash
from torch import Tensor

from burnish.errors import InputError
from burnish.model.quantized import quantized_like, store_as_bytes
from burnish.runtime.files import write_json
from burnish.runtime.hub import ADAPTER_CONFIG, BASE_FILE, BASE_FORMAT_VERSION, find_file
from burnish.runtime.logs import log, warn_once
from burnish.runtime.serialization import dtype_name

BASE = "_burnish_base"  # on the transformers model under an adapter
_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")
_MODEL_FILES = re.compile(r"(model|pytorch_model).*\.(safetensors|bin|index\.json)|.*\.py")
# Settings that do not change what a loaded model computes, or that are saved by other means.
_INCIDENTAL = re.compile(
    r"_.*|output_.*|.*drop.*|.*_token_id|.*loss_coef|architectures|auto_map|dtype|id2label|label2id|pretraining_tp|"
    r"quantization_config|return_dict|transformers_version|use_cache|vocab_size|distributed_config"
)


@dataclass(frozen=True)
class Destination:
    """What a save needs to know of the trainer's output folder, tokenizer and dtype."""

    home: Path  # where a base's folder goes. The adapter itself may be written elsewhere, and moved
    tokenizer_files: Collection[str] = ()  # in the adapter's folder
    is_own_tokenizer: bool = False
    dtype: torch.dtype | None = None  # that the saved weights are cast to


@dataclass(frozen=True)
class Base:
    """The model under an adapter: which published one it is, and where it differs from that."""

    kind: Any  # the model's class
    name: str | None  # a hub name or an absolute path
    hub: Mapping[str, Any] = field(repr=False)  # the options that find its files
    config: Mapping[str, Any]  # the settings that are not the named model's
    lacks_stops: bool = False
    digest: str | None = None  # of the weights, if they are not the named model's
    only_tables: bool = False  # whether they differ in the embeddings alone, which the adapter then brings
    quantization: Mapping[str, Any] | None = None  # as it was applied to the named model

    @property
    def own_weights(self) -> bool:
        """Whether the named model and the adapter do not make the trained model."""
        return self.digest is not None and not self.only_tables


def settings_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of a config's entries that bear on the logits."""
    kept = {key: value for key, value in config.items() if not _INCIDENTAL.fullmatch(key)}
    return {key: settings_of(value) if _is_part(key, value) else value for key, value in kept.items()}


def describe_base(inner: Any, hub: Mapping[str, Any], given: Collection[str] | None, stops: Collection[int]) -> Base:
    """Describe `inner` by the options `given` to load it, or without them by comparing it with its files."""
    name = inner.name_or_path or None
    name = os.path.abspath(name) if name and os.path.isdir(name) else name  # noqa: PTH100, PTH112
    settings, quantizer = settings_of(inner.config.to_dict()), getattr(inner, "hf_quantizer", None)
    quantization = None
    if quantizer and not quantizer.pre_quantized and hasattr(quantizer.quantization_config, "load_in_4bit"):
        quantization = quantizer.quantization_config.to_dict()
    base = Base(type(inner), name, hub, {}, quantization=quantization)
    # Adapters are not merged into what other backends have packed, and loading that again may need a GPU.
    if given is not None or (quantizer and not hasattr(quantizer.quantization_config, "load_in_4bit")):
        config = {key: value for key, value in settings.items() if key in (given or ())}
        return replace(base, config=config, lacks_stops=not set(stops) <= set(stops_of(inner)))
    weights = plain_weights(inner)
    if (found := _load_published(inner, name, hub)) is None:
        if name and not Path(name).is_absolute():
            warn_once(
                f"{name} is not in the default hub cache, so the adapter will be saved with a copy of its whole base. "
                "If you loaded it with cache_dir, give the trainer its name and that option in model_init_kwargs."
            )
        return replace(base, digest=_digest(weights))
    published, missing = found
    theirs, stored = settings_of(published.config.to_dict()), published.state_dict()
    config = {key: value for key, value in settings.items() if theirs.get(key, value) != value}
    base = replace(base, config=config, lacks_stops=not set(stops) <= set(stops_of(published)))
    if any(getattr(adapter, "layer_replication", None) for adapter in inner.peft_config.values()):
        return replace(base, config={})  # peft has rearranged the layers, and does so again on loading
    compared = stored.keys() & weights.keys() - missing
    changed = {key for key in compared if not (weights[key].requires_grad or _is_same(weights[key], stored[key]))}
    if not changed:
        return base
    tables = published.get_input_embeddings(), published.get_output_embeddings()
    paths = {path for path, module in published.named_modules() if any(module is table for table in tables)}
    return replace(base, digest=_digest(weights), only_tables=all(key.rpartition(".")[0] in paths for key in changed))


def stops_of(model: Any) -> list[int]:
    stops = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    return [stops] if isinstance(stops, int) else list(stops or ())


def plain_name(name: str) -> str:
    """Return what a tensor under an adapter was called before peft wrapped its module."""
    return _WRAPPERS.sub("", name)


def plain_weights(inner: Any) -> dict[str, Tensor]:
    """Return the state of the model without its adapters."""
    state = inner.state_dict(keep_vars=True)
    return {plain_name(key): value for key, value in state.items() if not inner.peft_config.keys() & key.split(".")}


def save_base(inner: Any, folder: Path, destination: Destination) -> None:
    """Have the adapter in `folder` name a base that loads as the one that it was trained on."""
    base: Base = getattr(inner, BASE)
    config, adapter = dict(base.config), _read(folder / ADAPTER_CONFIG)
    if not inner.can_generate():  # a classifier is read at the last token before the padding
        live = inner.config.to_dict()
        config |= {key: value for key, value in live.items() if re.fullmatch("id2label|label2id|pad_token_id", key)}
    record = {"name": base.name, "revision": adapter.get("revision"), "own_weights": base.own_weights}
    record |= {"config": base.config, "quantization_config": base.quantization, "folder": None}
    record["dtype"] = inner.config.to_dict()["dtype"] if base.quantization else None
    adapter["base_model_name_or_path"] = base.name
    if base.digest and "init_lora_weights" in adapter:  # some ways to start change the base, and would do so again
        adapter["init_lora_weights"] = True
    differs = base.digest or config or base.lacks_stops or destination.is_own_tokenizer
    if differs and (made := _make_folder(inner, base, config, folder, destination)):
        adapter["base_model_name_or_path"], record["folder"] = str(made), made.name
    write_json(folder / ADAPTER_CONFIG, adapter, sort_keys=True)
    if record["folder"] or base.quantization:
        write_json(folder / BASE_FILE, {"format_version": BASE_FORMAT_VERSION} | record, sort_keys=True)


def name_published_base(folder: Path) -> None:
    """Name the published base in an adapter that leaves this machine, without writing through any link."""
    record = _read(folder / BASE_FILE) if (folder / BASE_FILE).is_file() else None
    if record and not record["own_weights"]:
        adapter = _read(folder / ADAPTER_CONFIG)
        (folder / ADAPTER_CONFIG).unlink()
        write_json(folder / ADAPTER_CONFIG, adapter | {"base_model_name_or_path": record["name"]}, sort_keys=True)


def _make_folder(inner: Any, base: Base, config: dict[str, Any], folder: Path, destination: Destination) -> Path | None:
    source = None if base.digest else _files_of(base)
    if not (source or base.digest):  # which must not cost the run its save
        warn_once(f"The adapter's base is no longer at {base.name}. Put it back there, then run `burnish merge`.")
        return None
    files = {name: (folder / name).read_bytes() for name in sorted(destination.tokenizer_files)}
    if inner.can_generate():
        files["generation_config.json"] = (folder / "generation_config.json").read_bytes()
    if source:
        config |= {"dtype": dtype_name(_dtype(inner))}
        files["config.json"] = json.dumps(_overlaid(_read(source / "config.json"), config), indent=2).encode()
    links = sorted(path for path in source.iterdir() if _MODEL_FILES.fullmatch(path.name)) if source else []
    contents = repr([base.digest, links, config, *files]).encode() + b"".join(files.values())
    target = destination.home.resolve() / f"base-{xxhash.xxh3_64_hexdigest(contents)}"
    if target.is_dir():
        return target
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        (draft := Path(scratch, "base")).mkdir()
        for path in links:
            _link(path, draft / path.name)
        if not source:
            _save_plain(inner, base.kind, draft)
        for name, data in files.items():
            (draft / name).parent.mkdir(exist_ok=True)
            (draft / name).write_bytes(data)
        draft.rename(target)
    holds = f"links to the weights of {base.name}" if source else "the weights that it was trained on"
    log.info("The adapter names %s as its base, so that it loads as it was trained. That holds %s.", target, holds)
    return target


def _files_of(base: Base) -> Path | None:
    with suppress(InputError):
        if config := find_file(base.name or "", "config.json", **{**base.hub, "local_files_only": True}):
            return config.parent
    return None


def _link(source: Path, target: Path) -> None:
    try:
        target.symlink_to(source)
    except OSError:  # as on Windows, and on a mounted bucket
        shutil.copyfile(source, target)


def _overlaid(config: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    inside = {key for key, value in changes.items() if _is_part(key, value) and config.get(key)}
    return config | {key: _overlaid(config[key], value) if key in inside else value for key, value in changes.items()}


def _is_part(key: str, value: Any) -> bool:
    """Whether this entry of a config is the config of a part, such as a vision tower."""
    return key.endswith("_config") and isinstance(value, Mapping)


def _dtype(inner: Any) -> torch.dtype:
    """Return the dtype of the frozen weights. A wrapped table's `weight` is computed, which a shard does not allow."""
    return next(inner.get_input_embeddings().parameters()).dtype


def _save_plain(inner: Any, kind: Any, folder: Path) -> None:
    """Save the base through an empty copy, since transformers would take the adapter's layers for the model's own."""
    with torch.device("meta"):
        copied = kind._from_config(copy.deepcopy(inner.config), dtype=_dtype(inner))
    copied.save_pretrained(folder, state_dict={key: value.detach() for key, value in plain_weights(inner).items()})


def _load_published(inner: Any, name: str | None, hub: Mapping[str, Any]) -> tuple[Any, set[str]] | None:
    """Map the model of this name from its files, and list the weights that those lack. Nothing is downloaded."""
    options = {**hub, "local_files_only": True} | ({} if inner.can_generate() else {"num_labels": 1})
    try:
        with _quietly(), torch.random.fork_rng(devices=[]):
            model, report = type(inner).from_pretrained(name or "", dtype="auto", output_loading_info=True, **options)
    except (OSError, ValueError, RuntimeError):
        return None
    store_as_bytes(model)
    return model, set(report["missing_keys"])


@contextmanager
def _quietly() -> Iterator[None]:
    before = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(before)


def _is_same(tensor: Tensor, stored: Tensor) -> bool:
    """Compare two weights, apart from the rounding that loading in another precision brings."""
    if stored.is_floating_point() and not tensor.is_floating_point():
        stored = quantized_like(tensor, stored)
    stored = stored.data.to(tensor.device)
    roundings = (stored.dtype, torch.bfloat16, torch.float16)
    return any(torch.equal(tensor.data, stored.to(dtype).to(tensor.dtype)) for dtype in roundings)


def _digest(weights: Mapping[str, Tensor]) -> str:
    state = xxhash.xxh3_64()
    for tensor in weights.values():
        if not tensor.requires_grad:
            state.update(tensor.data.cpu().reshape(-1).view(torch.uint8).numpy().data)
    return state.hexdigest()


def _read(file: Path) -> dict[str, Any]:
    return dict(json.loads(file.read_bytes()))
