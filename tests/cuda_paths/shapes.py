"""Models with the shapes of real ones. On the stand-in their weights take neither memory nor time."""

import numpy as np
import peft
import torch
import transformers
from random_models import PUBLISHED

from burnish.sequence import Sequence

CUDA = torch.device("cuda", 0)


def shaped_model(name, dtype=torch.float32, device=CUDA, **changes):
    """`changes` go to the config, as in `num_hidden_layers=1`."""
    architecture, sizes = PUBLISHED[name]
    config = transformers.AutoConfig.for_model(architecture, **sizes | changes)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def in_four_bits(name, dtype):
    """As transformers leaves a model under `load_in_4bit`, with NF4 and nested quantization."""
    from bitsandbytes.nn import Linear4bit, Params4bit  # its import starts CUDA

    model, packed = shaped_model(name, dtype, "meta"), {}
    layers = model.model.layers
    for path, linear in list(layers.named_modules()):
        if isinstance(linear, torch.nn.Linear):
            layer = packed[path] = Linear4bit(linear.in_features, linear.out_features, False, dtype, device="meta")
            weight = torch.empty_like(linear.weight, device=CUDA)
            layer.weight = Params4bit(weight, requires_grad=False, quant_type="nf4", module=layer).to(CUDA)
            layers.set_submodule(path, torch.nn.Identity())
    model.to_empty(device=CUDA).tie_weights()
    for path, layer in packed.items():
        layers.set_submodule(path, layer)
    model.is_quantized = model.is_loaded_in_4bit = True
    return model


def lora():
    return peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")


def chats(count, prompt, answer, *, shared=False):
    """Sequences of random ids, with `prompt` and `answer` tokens each. If `shared`, all have the same prompt."""
    rng = np.random.default_rng(0)
    stems = rng.integers(1, 1000, (count, prompt))
    made = [Sequence.from_completion(stems[0] if shared else stem, rng.integers(1, 1000, answer)) for stem in stems]
    return [sequence.with_columns(weights=1, advantages=1) for sequence in made]
