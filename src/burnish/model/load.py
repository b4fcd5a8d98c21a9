"""From a name, a folder or an object to a model on its device, with an adapter if one is asked for."""

import copy
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import nn
from transformers.utils import cached_file, find_adapter_config_file

from burnish.errors import InputError
from burnish.model.hub_kernels import asks_for_kernels, fetching_nothing, import_bitsandbytes, settle_kernels
from burnish.model.layers import decoder_layers
from burnish.model.quantized import NEEDS_ADAPTER, asks_to_quantize, keep_trainable, warn_of_slow_products
from burnish.remote_code import load_pretrained, pick_hub_options

ModelSource = str | os.PathLike[str] | nn.Module
ADAPTER_WEIGHTS = "adapter_model.safetensors"
LOADED_VOCABULARY = "_burnish_loaded_vocabulary"  # on a model loaded here: its size then, by which a resize shows
UNCHANGED = "_burnish_unchanged"  # on a model whose own weights are known to be those of its files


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
) -> Any:
    """Load or adopt a model. `dtype` is that of weights under an adapter; all others load in fp32.

    A saved adapter is put on `base`, or else on the model that it names. `mapped` weights keep the dtype of
    their files, and so stay in them until they are read.
    """
    if isinstance(source, nn.Module):
        if init_kwargs:
            raise InputError("model_init_kwargs cannot apply to a model that is already loaded: pass its name instead.")
        model: Any = source
    else:
        options = {"trust_remote_code": trust_remote_code, **(init_kwargs or {})}
        adapter = find_adapter(os.fspath(source), options)
        if mapped and asks_for_kernels(options):
            raise InputError("Hub kernels need the whole model on one device. Leave use_kernels out of its options.")
        if adapter or asks_to_quantize(options):
            import_bitsandbytes()
        if asks_to_quantize(options):
            if trained and peft_config is None and not adapter:
                raise InputError(NEEDS_ADAPTER)
            options["device_map"] = options.get("device_map") or {"": device}  # quantized as it is placed
        if adapter:
            model = _load_adapted(os.fspath(source), adapter, base, "auto" if mapped else dtype, scalar_head, options)
        else:
            wanted = "auto" if mapped else dtype if peft_config else torch.float32
            model = _load_weights(os.fspath(source), wanted, scalar_head, options)
    if scalar_head:
        if not has_scalar_head(model):
            raise InputError(
                f"{type(model).__name__} is not a causal model with one score. Give the name of a causal language "
                "model, or load it with AutoModelForSequenceClassification and num_labels=1."
            )
    elif has_scalar_head(model) or not hasattr(model, "generate") or model.config.is_encoder_decoder:
        raise InputError(f"{type(model).__name__} is not a causal language model: load it with AutoModelForCausalLM.")
    if len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        raise InputError("The model is spread over several devices: load it without device_map.")
    if peft_config is not None:
        with _seeming(model, dtype, peft_config) if mapped and model is not source else nullcontext():
            model = add_adapter(model, peft_config, (init_kwargs or {}).get("revision"))
    if any(config.is_prompt_learning for config in getattr(model, "peft_config", {}).values()):
        raise InputError("Adapters that insert virtual tokens are not supported: use LoraConfig.")
    if getattr(model, "is_quantized", False):
        if trained and not has_adapter(model):
            raise InputError(NEEDS_ADAPTER)
        keep_trainable(model)
        warn_of_slow_products(model, device, dtype)
    settle_kernels(model.to(device), asked=asks_for_kernels(init_kwargs or {}))
    return model


def has_adapter(model: nn.Module) -> bool:
    return bool(getattr(model, "peft_config", None))


def has_scalar_head(model: Any) -> bool:
    """transformers names the head `score` in the classifiers of causal models, and otherwise in those of encoders."""
    inner = base_model(model)
    return isinstance(getattr(inner, "score", None), nn.Module) and inner.config.num_labels == 1


def base_model(model: Any) -> Any:
    """The transformers model inside a peft wrapper, or the model itself."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def find_adapter(name: str, options: dict[str, Any]) -> Any:
    """The adapter's `PeftConfig` if `name` is an adapter, and otherwise None."""

    def find(name: str, trust_remote_code: bool, **hub: Any) -> str | None:
        return find_adapter_config_file(name, **hub)

    path = load_pretrained(find, name, trust_remote_code=options["trust_remote_code"], **pick_hub_options(options))
    if not path:
        return None
    import peft  # slow to import, and needed only with adapters

    return peft.PeftConfig.from_pretrained(str(Path(path).parent))


def _load_adapted(
    name: str, adapter: Any, base_name: str | None, dtype: torch.dtype | str, scalar_head: bool, options: dict[str, Any]
) -> Any:
    import peft

    base_options = {key: value for key, value in options.items() if key not in ("revision", "subfolder")}
    if base_name is None and adapter.revision:
        base_options["revision"] = adapter.revision
    if not (base_name := base_name or adapter.base_model_name_or_path):
        raise InputError(f"The adapter in {name} names no base. Set base_model_name_or_path in adapter_config.json.")
    base = _load_weights(base_name, dtype, scalar_head, base_options)
    if (size := _saved_vocabulary(name, base, options)) not in (None, base.get_input_embeddings().weight.shape[0]):
        base.resize_token_embeddings(size, mean_resizing=False)  # the adapter brings every row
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


def _saved_vocabulary(name: str, base: Any, options: dict[str, Any]) -> int | None:
    """How many rows the adapter's own embeddings have, if it has any."""
    file = cached_file(name, ADAPTER_WEIGHTS, _raise_exceptions_for_missing_entries=False, **pick_hub_options(options))
    if file is None:
        return None
    path = next(path for path, module in base.named_modules() if module is base.get_input_embeddings())
    with safe_open(file, "pt") as saved:
        keys = [key for key in saved.keys() if f".{path}." in key and key.endswith(".weight")]  # noqa: SIM118
        return saved.get_slice(keys[0]).get_shape()[0] if keys else None


def _load_weights(name: str, dtype: torch.dtype | str, scalar_head: bool, options: dict[str, Any]) -> Any:
    known = pick_hub_options(options) | {"trust_remote_code": options["trust_remote_code"]}
    config = load_pretrained(transformers.AutoConfig.from_pretrained, name, **known)
    # A vision-language checkpoint keeps its own class, so that what is saved still has its vision tower.
    sees = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    options = dict(options)
    if scalar_head:
        auto, options["num_labels"] = transformers.AutoModelForSequenceClassification, 1
    options["dtype"] = options.pop("torch_dtype", None) or options.get("dtype") or dtype
    with fetching_nothing(auto, config, options) as safe:
        model = load_pretrained(auto.from_pretrained, name, **safe)
    setattr(model, LOADED_VOCABULARY, model.config.get_text_config().vocab_size)
    return model


@contextmanager
def _seeming(model: Any, dtype: torch.dtype, config: Any) -> Iterator[None]:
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


def add_adapter(model: Any, peft_config: Any, revision: str | None) -> Any:
    import_bitsandbytes()
    import peft

    if has_adapter(model):
        raise InputError("The model already has an adapter: drop peft_config to go on training it, or merge it first.")
    for name in getattr(peft_config, "modules_to_save", None) or ():
        if not any(path.endswith(name) for path, _ in model.named_modules()):
            raise InputError(f"modules_to_save names {name!r}, but the model has no such module. Check its spelling.")
    if has_scalar_head(model):  # under any other task the head would be neither trained nor saved
        peft_config = copy.deepcopy(peft_config)
        peft_config.task_type = peft.TaskType.SEQ_CLS
    elif getattr(peft_config, "task_type", None) == peft.TaskType.SEQ_CLS:
        raise InputError("The adapter's task type is SEQ_CLS, which is for reward models. Make it CAUSAL_LM.")
    try:
        return peft.get_peft_model(model, peft_config, revision=revision)
    except ValueError as error:
        raise InputError(f"peft_config does not fit this model: {error}") from error
