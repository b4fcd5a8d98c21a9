"""TRL's helpers that copy or change a model before it is given to a trainer."""

import copy
from itertools import count, takewhile
from typing import Any

from torch import nn
from transformers import PreTrainedTokenizerBase

from burnish.chat.loading import load_processing_class, tokenizer_of
from burnish.errors import InputError
from burnish.model.layers import decoder_layers


def clone_chat_template(
    model: Any, tokenizer: Any, source_tokenizer_path: str, resize_to_multiple_of: int | None = 64
) -> tuple[Any, Any, list[int]]:
    """Give the tokenizer another's template, added tokens and eos, and resize the model to it, both in place.

    Returns the model, the tokenizer and the ids of the new tokens, which include those that fill up the embeddings.
    """
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise InputError(f"clone_chat_template needs a tokenizer, not a {type(tokenizer).__name__}.")
    loaded = load_processing_class(source_tokenizer_path, trust_remote_code=False)
    source = tokenizer_of(loaded)
    if not loaded.chat_template or source.eos_token is None:
        raise InputError(f"{source_tokenizer_path} lacks a chat template or an eos token. Name a chat model.")
    known, num_known = tokenizer.get_vocab(), len(tokenizer)
    tokenizer.add_tokens([token for token in source.added_tokens_decoder.values() if token.content not in known])
    tokenizer.chat_template, tokenizer.eos_token = loaded.chat_template, source.eos_token
    model.config.eos_token_id = tokenizer.eos_token_id
    if model.can_generate():
        model.generation_config.eos_token_id = tokenizer.eos_token_id
    num_rows = model.resize_token_embeddings(len(tokenizer), resize_to_multiple_of).weight.shape[0]
    fillers = (f"<extra_id_{number}>" for number in count())
    while len(tokenizer) < num_rows:
        tokenizer.add_tokens(next(fillers))
    return model, tokenizer, list(range(num_known, len(tokenizer)))


def create_reference_model(model: Any, num_shared_layers: int | None = None, pattern: str | None = None) -> Any:
    """Return a frozen copy of the model, in evaluation mode.

    The parameters before layer `num_shared_layers` are frozen in `model` too, and stored once. `pattern` spells the
    name of a layer, as in "transformer.h.{layer}", for a model whose layers are not found without it.
    """
    shared = [] if num_shared_layers is None else _parameters_before(model, num_shared_layers, pattern)
    views = {id(parameter): copy.copy(parameter.requires_grad_(False)) for parameter in shared}
    return copy.deepcopy(model, views).requires_grad_(False).eval()


def disable_dropout_in_model(model: nn.Module) -> None:
    """Set the rate of every `Dropout` module to 0."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0


def _parameters_before(model: Any, layer: int, pattern: str | None) -> list[nn.Parameter]:
    if pattern is None:
        layers = decoder_layers(model)
        own = set(layers[layer].parameters()) if 0 <= layer < len(layers) else set()
    else:
        own = {parameter for name, parameter in model.named_parameters() if pattern.format(layer=layer) in name}
    if not own:
        raise InputError(
            f"num_shared_layers={layer} leaves no layer to train, or none was found. Make it less than the number of "
            'layers, and if need be give their name as pattern, such as "model.layers.{layer}".'
        )
    return list(takewhile(lambda parameter: parameter not in own, model.parameters()))
