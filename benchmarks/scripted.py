"""A model that says sixteen random words and then calls the tool `look`, in every turn and in any library.

It has a real model's shape, and so its cost. Its layers add nothing to the embedding, and its head maps each token to
those that may follow it.
"""

from importlib.resources import files
from itertools import pairwise

import torch
import transformers

_OPEN, _CLOSE = '\n<tool_call>\n{"name": "look", "arguments": {"word": "', '"}}\n</tool_call>'
_WORDS, _CHOICES = 16, 4
_SURE = 30  # the logit of an allowed token; all others have about 0


def scripted_model(folder, name, **shape):
    """Save it with the tokenizer of `name`, and with a template whose calls both libraries parse."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.add_tokens([_OPEN, _CLOSE])
    tokenizer.chat_template = files("trl").joinpath("chat_templates/qwen2_5.jinja").read_text()
    spelt = tokenizer.batch_decode([[token] for token in range(5000, 7000)])
    words = [token for token, text in enumerate(spelt, 5000) if text[0] == " " and text[1:].isalpha()]
    *said, argument = (words[start : start + _CHOICES] for start in range(0, (_WORDS + 1) * _CHOICES, _CHOICES))
    newline, opening, closing = (tokenizer.encode(text) for text in ("\n", _OPEN, _CLOSE))
    stages = [newline, *said, opening, argument, closing, [tokenizer.eos_token_id]]

    config = transformers.AutoConfig.from_pretrained(
        name, vocab_size=len(tokenizer), tie_word_embeddings=False, **shape
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).requires_grad_(False)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    directions = torch.linalg.qr(torch.randn(config.hidden_size, len(stages))).Q.T
    for direction, (tokens, following) in zip(directions, pairwise(stages), strict=False):
        model.get_input_embeddings().weight[tokens] = direction * config.hidden_size**0.5
        model.get_output_embeddings().weight[following] = direction * _SURE / config.hidden_size**0.5
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
