"""Models with the shapes of real ones. On the stand-in their weights take neither memory nor time."""

import numpy as np
import peft
import torch
from random_models import in_four_bits, shaped_model

from burnish.sequence import Sequence

__all__ = ["CUDA", "chats", "in_four_bits", "lora", "shaped_model"]
CUDA = torch.device("cuda", 0)


def lora():
    return peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")


def chats(count, prompt, answer, *, shared=False):
    """Sequences of random ids, with `prompt` and `answer` tokens each. If `shared`, all have the same prompt."""
    rng = np.random.default_rng(0)
    stems = rng.integers(1, 1000, (count, prompt))
    made = [Sequence.from_completion(stems[0] if shared else stem, rng.integers(1, 1000, answer)) for stem in stems]
    return [sequence.with_columns(weights=1, advantages=1) for sequence in made]
