"""Loads a model from a name, a folder or an object onto its device, with an adapter if one is asked for."""

import copy
import os
import tempfile
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import nn

from burnish.errors import InputError
from burnish.model.adapter_base import BASE, describe_base, plain_name, settings_of, stops_of
from burnish.model.adapter_checks import require_supported, train_indistinct_stops
from burnish.model.device_map import gather, is_spread, take_device_map
from burnish.model.hub_kernels import asks_for_kernels, fetching_nothing, import_bitsandbytes, settle_kernels
from burnish.model.injected import remove_untrained_adapter
from burnish.model.layers import decoder_layers
from burnish.model.memory.loading import load_onto, refusing_too_large
from burnish.model.quantized import (
    NEEDS_ADAPTER,
    asks_to_quantize,
    keep_trainable,
    store_as_bytes,
    unpack,
    warn_of_slow_products,
)
from burnish.runtime.hub import ADAPTER_CONFIG, find_file, load_pretrained, pick_hub_options, read_base

ModelSource = str | os.PathLike[str] | nn.Module
ADAPTER_WEIGHTS = "adapter_model.safetensors"
UNCHANGED = "_burnish_unchanged"  # on a model whose own weights are known to be those of its files
_OPTIONS = "_burnish_options"  # on a model that has just been loaded here: those that its files do not have anyway
_OTHER_FILES = {"subfolder", "variant", "gguf_file", "key_mapping", "config", "state_dict"}  # than a plain load reads
_REPEATABLE = (True, False, "gaussian", "pissa", "olora")  # the starts that leave a base as peft finds it on loading


def load_model(
    source: ModelSource,
    device: torch.device,
    dtype: torch.dtype,
    *,
    peft_config: Any = None,
    init_kwargs: Mapping[str, Any] | None = None,
    trust_remote_code: bool = False,
    scalar_head: bool = False,
    trained: bool = False,
    base: str | None = None,
    mapped: bool = False,
    unpacked: bool = False,
    stops: Collection[int] = (),
    lora_only: bool = False,
) -> Any:
    """Load or adopt a model. Named weights load in `dtype`, or in fp32 if they are `trained` themselves.

    A saved adapter is put on `base`, or else on the model that it names. `mapped` weights keep the dtype of
    their files, and so stay in them until they are read. `unpacked` dequantizes the base of a saved adapter.
    `stops` are the tokens that the model will be taught to end on, by plain LoRA if the learner is `lora_only`.
    """
    if isinstance(source, nn.Module):
        if init_kwargs:
            raise InputError("model_init_kwargs cannot apply to a model that is already loaded: pass its name instead.")
        model: Any = source
        has_device_map = is_spread(model)
    else:
        options = {"trust_remote_code": trust_remote_code, **(init_kwargs or {})}
        has_device_map = take_device_map(options)
        adapter = find_adapter(os.fspath(source), options)
        if mapped and asks_for_kernels(options):
            raise InputError("Hub kernels need the whole model on one device. Leave use_kernels out of its options.")
        if adapter or asks_to_quantize(options):
            import_bitsandbytes()
        if asks_to_quantize(options):
            if trained and peft_config is None and not adapter:
                raise InputError(NEEDS_ADAPTER)
            options["device_map"] = {"": device}  # quantized as it is placed
        with refusing_too_large(source, device, has_device_map=has_device_map, quantized=asks_to_quantize(options)):
            if adapter:
                model = _load_base(os.fspath(source), base, device, "auto" if mapped else dtype, scalar_head, options)
                if unpacked:
                    unpack(model)
                model = _load_adapter(os.fspath(source), model, options)
            else:
                wanted = "auto" if mapped else torch.float32 if trained and peft_config is None else dtype
                model = _load_weights(os.fspath(source), device, wanted, scalar_head, options)
    if scalar_head:
        if not has_scalar_head(model):
            raise InputError(
                f"{type(model).__name__} is not a causal model with one score. Give the name of a causal language "
                "model, or load it with AutoModelForSequenceClassification and num_labels=1."
            )
    elif has_scalar_head(model) or not hasattr(model, "generate") or model.config.is_encoder_decoder:
        raise InputError(f"{type(model).__name__} is not a causal language model: load it with AutoModelForCausalLM.")
    if has_device_map and not (mapped and model is not source):  # mapped weights take no memory yet
        gather(model, device)
    store_as_bytes(model)
    if peft_config is not None:
        with _faking_dtype(model, dtype, peft_config) if mapped and model is not source else nullcontext():
            model = add_adapter(model, peft_config, (init_kwargs or {}).get("revision"))
    if getattr(model, "is_quantized", False):
        if trained and not has_adapter(model):
            raise InputError(NEEDS_ADAPTER)
        keep_trainable(model)
        warn_of_slow_products(model, device, dtype)
    inner = base_model(model)
    loaded_with = vars(inner).pop(_OPTIONS, None)
    if has_adapter(model) and not getattr(inner, UNCHANGED, False):
        require_supported(model)
        if trained and has_adapter(inner):  # not for a method that wraps whole blocks
            _describe_base(model, loaded_with, stops)
            if stops and not scalar_head:
                train_indistinct_stops(inner, active_adapter(model), stops, by_lora=lora_only)
    if not scalar_head and (unlisted := sorted(set(stops) - set(stops_of(inner)))):
        inner.generation_config.eos_token_id = stops_of(inner) + unlisted
    with refusing_too_large(source, device, quantized=getattr(model, "is_quantized", False)):
        model.to(device)
    settle_kernels(model, asked=asks_for_kernels(init_kwargs or {}))
    return model


def has_adapter(model: nn.Module) -> bool:
    return bool(getattr(model, "peft_config", None))


def active_adapter(model: Any) -> str:
    """Return the name of the adapter that is trained and saved."""
    names = model.active_adapters() if base_model(model) is model else model.active_adapters
    if len(names) != 1:
        raise InputError("A saved folder holds one adapter. Merge the others into the base, or use set_adapter.")
    return str(names[0])


def has_scalar_head(model: Any) -> bool:
    """Tell whether this is a causal classifier with one label. Only those have a head that is named `score`."""
    inner = base_model(model)
    return isinstance(getattr(inner, "score", None), nn.Module) and inner.config.num_labels == 1


def base_model(model: Any) -> Any:
    """Return the transformers model inside a peft wrapper, or the model itself."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def auto_class(config: Any, *, scalar_head: bool) -> Any:
    """A vision-language checkpoint keeps its own class, so that what is saved still has its vision tower."""
    if scalar_head:
        return transformers.AutoModelForSequenceClassification
    has_vision = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM


def find_adapter(name: str, options: dict[str, Any]) -> Any:
    """Return the `PeftConfig` if `name` is an adapter, and otherwise None."""

    def find(name: str, trust_remote_code: bool, **hub: Any) -> Any:
        return find_file(name, ADAPTER_CONFIG, **hub)

    path = load_pretrained(find, name, trust_remote_code=options["trust_remote_code"], **pick_hub_options(options))
    if not path:
        return None
    import peft  # slow to import, and needed only with adapters

    return peft.PeftConfig.from_pretrained(str(path.parent))


def add_adapter(model: Any, peft_config: Any, revision: str | None) -> Any:
    import_bitsandbytes()
    import peft

    if base_model(model) is not model:
        raise InputError("The model already has an adapter: drop peft_config to go on training it, or merge it first.")
    if has_adapter(model):  # programs wrap a model to count its parameters, and then hand over the inner one
        remove_untrained_adapter(model)
    for name in getattr(peft_config, "modules_to_save", None) or ():
        if not any(path.endswith(name) for path, _ in model.named_modules()):
            raise InputError(f"modules_to_save names {name!r}, but the model has no such module. Check its spelling.")
    peft_config = copy.deepcopy(peft_config)  # it is written into, and the caller may use it again
    if has_scalar_head(model):  # under any other task the head would be neither trained nor saved
        peft_config.task_type = peft.TaskType.SEQ_CLS
    elif getattr(peft_config, "task_type", None) == peft.TaskType.SEQ_CLS:
        raise InputError("The adapter's task type is SEQ_CLS, which is for reward models. Make it CAUSAL_LM.")
    try:
        return peft.get_peft_model(model, peft_config, revision=revision)
    except ValueError as error:
        raise InputError(f"peft_config does not fit this model: {error}") from error


def _describe_base(model: Any, loaded_with: Mapping[str, Any] | None, stops: Collection[int]) -> None:
    inner, adapter = base_model(model), model.peft_config[active_adapter(model)]
    hub = pick_hub_options({**(loaded_with or {}), "revision": adapter.revision, "subfolder": None})
    is_repeatable = getattr(adapter, "init_lora_weights", True) in _REPEATABLE
    is_as_named = loaded_with is not None and not _OTHER_FILES & loaded_with.keys() and is_repeatable
    setattr(inner, BASE, describe_base(inner, hub, loaded_with if is_as_named else None, stops))


def _load_base(
    name: str,
    base_name: str | None,
    device: torch.device,
    dtype: torch.dtype | str,
    scalar_head: bool,
    options: dict[str, Any],
) -> Any:
    """Load the base of the adapter `name` as it was in training: with the same settings and the same quantization."""
    known = read_base(name, **pick_hub_options(options))
    base_options = {key: value for key, value in options.items() if key not in ("revision", "subfolder")}
    if base_name is None and known["revision"]:
        base_options["revision"] = known["revision"]
    if not (base_name := base_name or known["weights"]):
        raise InputError(f"The adapter in {name} names no base. Set base_model_name_or_path in adapter_config.json.")
    if known.get("quantization_config") and dtype != "auto" and not known["own_weights"]:
        quantization = transformers.BitsAndBytesConfig.from_dict(known["quantization_config"])
        base_options = {"quantization_config": quantization, "device_map": {"": device}} | base_options
        dtype = known["dtype"]  # the same weights are packed otherwise from another precision
    with _without_adapter(base_name) as files:
        model = _load_weights(files, device, dtype, scalar_head, base_options, known.get("config"))
    model.name_or_path = model.config.name_or_path = base_name
    return model


@contextmanager
def _without_adapter(name: str) -> Iterator[str]:
    """Yield a folder to load the model from, since transformers puts on it any adapter that lies in its own."""
    if not all(Path(name, file).is_file() for file in ("config.json", ADAPTER_CONFIG)):
        yield name
        return
    with tempfile.TemporaryDirectory() as links:
        for path in Path(name).resolve().iterdir():
            if path.name != ADAPTER_CONFIG:
                Path(links, path.name).symlink_to(path)
        yield links


def _load_adapter(name: str, base: Any, options: dict[str, Any]) -> Any:
    import peft

    saved = _saved_shapes(name, options)
    if saved.keys() & base.state_dict().keys():
        delattr(base, _OPTIONS)  # the adapter replaces some of its weights
    table = next(path for path, module in base.named_modules() if module is base.get_input_embeddings())
    if (shape := saved.get(f"{table}.weight")) and shape[0] != base.get_input_embeddings().weight.shape[0]:
        base.resize_token_embeddings(shape[0], mean_resizing=False)  # the adapter brings every row
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "(?s).*missing adapter keys")  # peft would go on with a fresh adapter
        try:
            return peft.PeftModel.from_pretrained(base, name, is_trainable=True, **pick_hub_options(options))
        except (UserWarning, RuntimeError, ValueError) as error:
            if isinstance(error, RuntimeError) and "size mismatch" not in str(error):
                raise
            raise InputError(
                f"The adapter in {name} does not fit {type(base).__name__}. Load the model that it was trained "
                "on, add it with PeftModel.from_pretrained(..., is_trainable=True), and pass that object."
            ) from error


def _saved_shapes(name: str, options: dict[str, Any]) -> dict[str, list[int]]:
    """Read the shapes of the adapter's tensors, by the names that they would have in its base."""
    if (file := find_file(name, ADAPTER_WEIGHTS, **pick_hub_options(options))) is None:
        return {}
    with safe_open(file, "pt") as saved:
        shapes = {key: saved.get_slice(key).get_shape() for key in saved.keys()}  # noqa: SIM118
    return {plain_name(key).removeprefix("base_model.model."): shape for key, shape in shapes.items()}


def _load_weights(
    name: str,
    device: torch.device,
    dtype: torch.dtype | str,
    scalar_head: bool,
    options: dict[str, Any],
    settings: Any = None,
) -> Any:
    """Load a model without an adapter. `settings` come from an adapter's files, so they may change only the config."""
    known = pick_hub_options(options) | {"trust_remote_code": options["trust_remote_code"]}
    config = load_pretrained(transformers.AutoConfig.from_pretrained, name, **known)
    auto = auto_class(config, scalar_head=scalar_head)
    find_file(name, "generation_config.json", **pick_hub_options(options))
    stored = config.to_dict()
    options = {key: value for key, value in settings_of(settings or {}).items() if key in stored} | options
    if scalar_head:
        options["num_labels"] = 1
    options["dtype"] = options.pop("torch_dtype", None) or options.get("dtype") or dtype
    with fetching_nothing(auto, config, options) as safe:
        model = load_onto(device, partial(load_pretrained, auto.from_pretrained, name), config, safe)
    store_as_bytes(model)  # before any saved adapter, which peft would round to the dtype of the storage
    setattr(model, _OPTIONS, {key: value for key, value in options.items() if (key, value) not in stored.items()})
    return model


@contextmanager
def _faking_dtype(model: Any, dtype: torch.dtype, config: Any) -> Iterator[None]:
    """peft rounds a new adapter to its base's dtype, so mapped layers are made to seem to be in `dtype`."""
    copies = any(getattr(config, name, None) for name in ("use_dora", "modules_to_save", "trainable_token_indices"))
    reads = copies or getattr(config, "init_lora_weights", None) not in (True, False, "gaussian")
    kept = {} if reads else {p: p.data for layer in decoder_layers(model) for p in layer.parameters()}
    for parameter in kept:
        parameter.data = torch.zeros((), dtype=dtype).expand(parameter.shape)
    try:
        yield
    finally:
        for parameter, data in kept.items():
            parameter.data = data
