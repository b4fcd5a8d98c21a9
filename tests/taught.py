"""Tiny students and teachers over a vocabulary of bytes, and a way to make any library sample the same ids."""

import zlib
from collections import Counter
from contextlib import contextmanager
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import tokenizers
import torch
import transformers
from datasets import Dataset
from plain import distance, flat_weights
from tiny import tiny_model

import burnish

PAD, START, STOP = 256, 257, 258
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|stop|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
OPTIONS = {
    "optim": "sgd",
    "learning_rate": 0.1,
    "max_grad_norm": 0.0,
    "bf16": False,
    "use_cpu": True,
    "gradient_checkpointing": False,
    "report_to": "none",
    "save_strategy": "no",
    "disable_tqdm": True,
    "logging_steps": 1,
    "per_device_train_batch_size": 4,
    "max_steps": 3,
}
TEXTS = ["The cat", "Once upon", "2+2=", "Why?", "A B C D", "Hello", "{x}", "So"]


def user(text):
    return [{"role": "user", "content": text}]


def byte_tokenizer(*, reverse=False):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|pad|>", "<|start|>", "<|stop|>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<|pad|>", eos_token="<|stop|>", chat_template=TEMPLATE, padding_side="left"
    )


def save_model(folder, architecture="llama", *, reverse=False, **options):
    tiny_model(architecture, **{"vocab_size": 259, "eos_token_id": STOP} | options).save_pretrained(folder)
    byte_tokenizer(reverse=reverse).save_pretrained(folder)
    return str(folder)


def build(method, model, rows, options=None, *, module="burnish", **arguments):
    library = import_module(module)
    config = getattr(library, f"{method}Config")(output_dir=f"{model}/out", **OPTIONS | (options or {}))
    trainer = getattr(library, f"{method}Trainer")
    return trainer(model=model, args=config, train_dataset=Dataset.from_list(rows), **arguments)


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history[:-1]]


@contextmanager
def scripted(longest=6):
    """The nth completion of a prompt is always the same few letters, with a stop unless there are `longest`."""
    asked = Counter()

    def write(prompt):
        asked[key := tuple(map(int, prompt))] += 1
        rng = np.random.default_rng([zlib.crc32(repr(key).encode()), asked[key]])
        return [*rng.integers(64, 90, size=rng.integers(1, longest + 2)).tolist(), STOP][:longest]

    def completion(tokens):
        return burnish.Completion(np.array(tokens), np.zeros(len(tokens)), "stop" if STOP in tokens else "length", 0)

    def ours(sampler, prompts, params, n):
        return [[completion(write(prompt.tokens)) for _ in range(n)] for prompt in prompts]

    def theirs(model, input_ids, generation_config=None, return_dict_in_generate=False, **_):
        written = [torch.tensor(write(row[row != PAD])) for row in input_ids]
        ids = torch.cat([input_ids, torch.nn.utils.rnn.pad_sequence(written, True, PAD)], 1)
        return SimpleNamespace(sequences=ids) if return_dict_in_generate else ids

    with (
        patch.object(burnish.Sampler, "generate", ours),
        patch.object(transformers.GenerationMixin, "generate", theirs),
    ):
        yield


def update(module, method, model, rows, options, arguments, longest=6):
    """What training on scripted samples does to a model that has left its initial weights, and the logs."""
    trainer = build(method, model, rows, options, module=module, processing_class=byte_tokenizer(), **arguments)
    generator = torch.Generator().manual_seed(0)
    for parameter in trainer.model.parameters():
        parameter.data += 0.03 * torch.randn(parameter.shape, generator=generator)
    before = flat_weights(trainer.model)
    with scripted(longest):
        trainer.train()
    return flat_weights(trainer.model) - before, trainer.state.log_history[:-1]


def assert_same(ours, theirs, metrics):
    for name in (*metrics, "loss", "grad_norm", "epoch"):
        found, expected = ([entry.get(name, np.nan) for entry in logs] for _, logs in (ours, theirs))
        assert not np.isnan(expected[0]), name
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4, err_msg=name)
    assert distance(ours[0], theirs[0]) < 2e-4
