"""A small random fp32 model with the same code as a given one, cheap enough to check on thousands of tokens."""

import copy
from typing import Any

import torch

from burnish.model.attention import Unsupported

WINDOW = 8
VOCABULARY = 64
_MOST_PARAMETERS = 50_000_000
# Sizes that no other setting has to agree with.
_LIMITS = {
    "vocab_size": VOCABULARY,
    "vocab_size_per_layer_input": VOCABULARY,
    "pad_token_id": 0,
    "sliding_window": WINDOW,
    "attention_chunk_size": WINDOW,
}
_WIDTHS = ("intermediate_size", "intermediate_size_mlp", "n_inner", "ffn_dim", "ffn_hidden_size", "lora_rank")


def miniature(model: Any) -> Any:
    """Try the smallest shape first; some architectures tie their widths or depth to settings unknown here."""
    failure: Exception = Unsupported("it stays too large")
    for shallow, narrow in ((True, True), (False, True), (True, False), (False, False)):
        try:
            config = _shrink(model.config, shallow, narrow)
            with torch.device("meta"):
                if type(model)(config).num_parameters() > _MOST_PARAMETERS:
                    continue
            return _build(type(model), config)
        except Exception as error:  # anything can go wrong in a model given sizes that its authors never tried
            failure = error
    raise Unsupported(f"no small copy of it could be built to check ({type(failure).__name__}: {failure})")


def _shrink(original: Any, shallow: bool, narrow: bool) -> Any:
    config = copy.deepcopy(original)
    text = config.get_text_config()
    _limit(text, _LIMITS)
    if shallow:
        _keep_each_kind_of_layer(text)
    if narrow:
        _keep_two_heads(text)
    for name in config.sub_configs:  # towers that text never reaches
        if (tower := getattr(config, name, None)) is not None and tower is not text:
            _limit(tower, {"num_hidden_layers": 1, "depth": 1})
            if narrow:
                _keep_two_heads(tower)
    config._attn_implementation = "eager"
    return config


def _limit(config: Any, limits: dict[str, int]) -> None:
    for name, value in list(vars(config).items()):
        if type(value) is int and (name in limits or name.endswith(_WIDTHS)):
            setattr(config, name, min(value, limits.get(name, 32)))


def _keep_each_kind_of_layer(config: Any) -> None:
    depth = config.num_hidden_layers
    per_layer = {name: value for name, value in vars(config).items() if isinstance(value, list) and len(value) == depth}
    kinds = [repr([value[layer] for value in per_layer.values()]) for layer in range(depth)]
    last_new = max(kinds.index(kind) for kind in kinds)
    config.num_hidden_layers = keep = min(depth, max(2, last_new + 1))
    for name, value in per_layer.items():
        setattr(config, name, value[:keep])


def _keep_two_heads(config: Any) -> None:
    name = next((name for name in ("num_attention_heads", "num_heads") if hasattr(config, name)), None)
    if name is None:
        return
    heads, settings = getattr(config, name), vars(config)
    config.hidden_size = 2 * (settings.get("head_dim") or config.hidden_size // heads)
    setattr(config, name, 2)
    if settings.get("num_key_value_heads"):
        config.num_key_value_heads = 2 if settings["num_key_value_heads"] == heads else 1


@torch.no_grad()
def _build(model_class: Any, config: Any) -> Any:
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        model = model_class(config).float().eval()
        # The usual small initial weights make attention nearly uniform, which would hide a wrong position.
        for parameter in model.parameters():
            if parameter.ndim > 1:
                parameter.normal_(std=config.get_text_config().hidden_size ** -0.5)
    model(input_ids=torch.ones(1, 2, dtype=torch.long), use_cache=False)
    return model
