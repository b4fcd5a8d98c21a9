"""Runs with tools and environments over a vocabulary of bytes, in which the model's turns can be scripted."""

import asyncio
import json
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
from chat.corpus import byte_tokenizer
from tiny import tiny_model

import burnish

START, END = "<|im_start|>", "<|im_end|>"
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{% for t in tools %}{{ t.function.name }};{% endfor %}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls or [] %}"
    '<call>{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}</call>'
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
OPTIONS = {
    "optim": "sgd",
    "learning_rate": 0.05,
    "bf16": False,
    "use_cpu": True,
    "report_to": "none",
    "save_strategy": "no",
    "disable_tqdm": True,
    "logging_steps": 1,
    "per_device_train_batch_size": 2,
    "max_steps": 1,
}


def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One number.
        b: Another.
    """
    return a + b


def user(text):
    return [{"role": "user", "content": text}]


def call(name, **arguments):
    return f"<call>{json.dumps({'name': name, 'arguments': arguments})}</call>"


def tool(function, name="act"):
    """A tool without arguments, out of a lambda."""
    function.__name__, function.__doc__ = name, "Acts."
    return function


def agent_tokenizer(template=TEMPLATE):
    return byte_tokenizer(template, special=[START, END], plain=["<call>", "</call>"], eos_token=END)


def model_for(tokenizer, architecture="llama", **options):
    return tiny_model(architecture, vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **options)


def build(folder, method="GRPO", options=None, *, tokenizer=None, **arguments):
    """A trainer, with what its rewards were given in `.scored` and what it trained on in `.trained`."""
    tokenizer, scored, trained = tokenizer or agent_tokenizer(), [], []

    def reward(**given):
        scored.append(SimpleNamespace(**given))
        return [float(index % 2) for index in range(len(given["prompts"]))]

    rewarded = method not in ("Distillation", "GKD", "SDFT", "SSD")
    grouped = method not in ("Distillation", "GKD", "OnlineDPO", "PPO", "SSD")
    given = {"model": model_for(tokenizer), "train_dataset": [{"prompt": user("Go")}], "processing_class": tokenizer}
    options = OPTIONS | ({"num_generations": 2} if grouped else {}) | (options or {})
    trainer = getattr(burnish, f"{method}Trainer")(
        args=getattr(burnish, f"{method}Config")(str(folder / "out"), **options),
        **given | ({"reward_funcs": reward} if rewarded else {}) | arguments,
    )
    forward_backward = trainer.learner.forward_backward

    def watch(units, loss):
        trained.extend(sequence for unit in units for sequence in unit)
        return forward_backward(units, loss)

    trainer.learner.forward_backward, trainer.scored, trainer.trained = watch, scored, trained
    return trainer


@contextmanager
def scripted(chat, *turns):
    """Turn n of every episode is `turns[n]`, or the last: text to which a stop is added, or ids. Yields the prompts."""
    asked, tokenizer = [], getattr(chat.processing_class, "tokenizer", chat.processing_class)

    async def sample(sampler, prompt, params, affinity):
        asked.append(prompt)
        number = chat.decode(prompt.tokens, verbatim=True).count(f"{START}assistant") - 1
        turn = turns[min(number, len(turns) - 1)]
        ids = tokenizer.encode(turn + END, add_special_tokens=False) if isinstance(turn, str) else turn
        ids = ids[: params.stop_length(ids)] if params.stop_strings else ids
        kept = np.array(ids[: params.max_tokens])
        await asyncio.sleep(0)
        return [burnish.Completion(kept, np.zeros(len(kept)), "stop" if len(kept) == len(ids) else "length", 0)]

    with patch.object(burnish.Sampler, "sample", sample):
        yield asked


def play(folder, *turns, method="GRPO", options=None, **arguments):
    """Train on scripted turns. The trainer gains `.entry`, its first log entry."""
    trainer = build(folder, method, options, **arguments)
    with scripted(trainer.chat, *turns) as trainer.asked:
        trainer.train()
    trainer.entry = trainer.state.log_history[0]
    return trainer


def text(trainer, tokens):
    return trainer.chat.decode(tokens, verbatim=True)


def results(trainer):
    """What the first episode's tools answered."""
    return [message["content"] for message in trainer.scored[0].completions[0] if message["role"] == "tool"]
