"""From a name, a folder or an object to a model on its device, with an adapter if one is asked for."""

import copy
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.utils import find_adapter_config_file

from burnish.errors import InputError
from burnish.remote_code import load_pretrained, pick_hub_options

ModelSource = str | os.PathLike[str] | nn.Module


def load_model(
    source: ModelSource,
    device: torch.device,
    dtype: torch.dtype,
    *,
    peft_config: Any = None,
    init_kwargs: Mapping[str, Any] | None = None,
    trust_remote_code: bool = False,
    scalar_head: bool = False,
) -> Any:
    """Load or adopt a model. `dtype` is that of weights under an adapter; all others load in fp32."""
    if isinstance(source, nn.Module):
        if init_kwargs:
            raise InputError("model_init_kwargs cannot apply to a model that is already loaded: pass its name instead.")
        model: Any = source
    else:
        options = {"trust_remote_code": trust_remote_code, **(init_kwargs or {})}
        model = _load_named(os.fspath(source), dtype, peft_config is not None, scalar_head, options)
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
        model = _add_adapter(model, peft_config)
    if any(config.is_prompt_learning for config in getattr(model, "peft_config", {}).values()):
        raise InputError("Adapters that insert virtual tokens are not supported: use LoraConfig.")
    return model.to(device)


def has_adapter(model: nn.Module) -> bool:
    return bool(getattr(model, "peft_config", None))


def has_scalar_head(model: Any) -> bool:
    """transformers names the head `score` in the classifiers of causal models, and otherwise in those of encoders."""
    inner = base_model(model)
    return isinstance(getattr(inner, "score", None), nn.Module) and inner.config.num_labels == 1


def base_model(model: Any) -> Any:
    """The transformers model inside a peft wrapper, or the model itself."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _load_named(name: str, dtype: torch.dtype, gets_adapter: bool, scalar_head: bool, options: dict[str, Any]) -> Any:
    hub = pick_hub_options(options)
    trust = options["trust_remote_code"]
    if adapter := load_pretrained(_adapter_config, name, trust_remote_code=trust, **hub):
        import peft  # slow to import, and needed only with adapters

        base_name = peft.PeftConfig.from_pretrained(Path(adapter).parent).base_model_name_or_path
        base_options = {key: value for key, value in options.items() if key not in ("revision", "subfolder")}
        base = _load_weights(base_name, dtype, scalar_head, base_options)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "(?s).*missing adapter keys")  # peft would go on with a fresh adapter
            try:
                return peft.PeftModel.from_pretrained(base, name, is_trainable=True, **hub)
            except UserWarning as error:
                raise InputError(
                    f"The adapter in {name} does not fit {type(base).__name__}. Load the model that it was trained "
                    "on, add it with PeftModel.from_pretrained(..., is_trainable=True), and pass that object."
                ) from error
    return _load_weights(name, dtype if gets_adapter else torch.float32, scalar_head, options)


def _adapter_config(name: str, trust_remote_code: bool, **hub: Any) -> str | None:
    return find_adapter_config_file(name, **hub)


def _load_weights(name: str, dtype: torch.dtype, scalar_head: bool, options: dict[str, Any]) -> Any:
    known = pick_hub_options(options) | {"trust_remote_code": options["trust_remote_code"]}
    config = load_pretrained(transformers.AutoConfig.from_pretrained, name, **known)
    # A vision-language checkpoint keeps its own class, so that what is saved still has its vision tower.
    sees = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    options = dict(options)
    if scalar_head:
        auto, options["num_labels"] = transformers.AutoModelForSequenceClassification, 1
    options["dtype"] = options.pop("torch_dtype", None) or options.get("dtype") or dtype
    return load_pretrained(auto.from_pretrained, name, **options)


def _add_adapter(model: Any, peft_config: Any) -> Any:
    import peft

    if has_adapter(model):
        raise InputError("The model already has an adapter: drop peft_config to go on training it, or merge it first.")
    for name in getattr(peft_config, "modules_to_save", None) or ():
        if not any(path.endswith(name) for path, _ in model.named_modules()):
            raise InputError(f"modules_to_save names {name!r}, but the model has no such module. Check its spelling.")
    if has_scalar_head(model):  # under any other task the head would be neither trained nor saved
        peft_config = copy.deepcopy(peft_config)
        peft_config.task_type = peft.TaskType.SEQ_CLS
    try:
        return peft.get_peft_model(model, peft_config)
    except ValueError as error:
        raise InputError(f"peft_config does not fit this model: {error}") from error
