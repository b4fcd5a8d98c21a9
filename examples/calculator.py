"""Teach a 135M model to use a calculator: SFT shows it how a call is written, and GRPO teaches it to rely on one.

python examples/calculator.py [--seed 0]
"""

import argparse
import random
import tempfile
from pathlib import Path

from transformers.utils import get_json_schema

from burnish import GRPOConfig, GRPOTrainer, Sampler, SamplingParams, SFTConfig, SFTTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = str(Path(__file__).with_name("tools.jinja"))


def multiply(a: int, b: int) -> int:
    """Multiply two numbers.

    Args:
        a: One number.
        b: The other.
    """
    return a * b


TOOLS = [get_json_schema(multiply)]


def problem(a, b):
    return {"prompt": [{"role": "user", "content": f"What is {a} times {b}?"}], "product": a * b}


def demonstration(a, b, *, calls):
    """Only some demonstrations use the tool, so the model learns that it can, and not yet that it should."""
    call = {"type": "function", "function": {"name": "multiply", "arguments": {"a": a, "b": b}}}
    use = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": str(a * b)}]
    answer = {"role": "assistant", "content": f"It is {a * b}."}
    return {"messages": [*problem(a, b)["prompt"], *use * calls, answer], "tools": TOOLS}


def is_right(completions, product, **_):
    answers = [messages[-1] for messages in completions]
    return [
        float(a["role"] == "assistant" and a["content"] == f"It is {p}.") for a, p in zip(answers, product, strict=True)
    ]


def examine(title, trainer, rows):
    """One sampled episode for each row, with at most one round of calls."""
    chat, sampler = trainer.chat, Sampler(trainer.learner.policy)
    params = SamplingParams(max_tokens=40, stop_tokens=chat.stop_tokens)
    prompts = [chat.prompt(row["prompt"], tools=TOOLS) for row in rows]
    last, continued = [], {}
    for index, [turn] in enumerate(sampler.generate(prompts, params)):
        last.append(message := chat.parse(turn.tokens, tools=TOOLS))
        arguments = [call["function"]["arguments"] for call in message.get("tool_calls", [])]
        if len(arguments) == 1 and {key: type(value) for key, value in arguments[0].items()} == {"a": int, "b": int}:
            result = {"role": "tool", "content": str(multiply(**arguments[0]))}
            bridge = chat.bridge([*rows[index]["prompt"], message], [result], tools=TOOLS, sampled=turn.tokens)
            continued[index] = prompts[index].then(turn.tokens).then(bridge)
    for index, [turn] in zip(continued, sampler.generate(continued.values(), params), strict=True):
        last[index] = chat.parse(turn.tokens, tools=TOOLS)
    reward = sum(is_right([[message] for message in last], [row["product"] for row in rows])) / len(rows)
    print(f"\n{title}: reward {reward:.2f} on {len(rows)} held-out problems, {len(continued)} of them with a call")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    seed = parser.parse_args().seed
    pairs = random.Random(seed).sample([(a, b) for a in range(12, 100) for b in range(12, 100)], 256)
    held_out, warm_up, practice = pairs[:64], pairs[64:192], pairs[192:]
    held_out = [problem(*pair) for pair in held_out]

    with tempfile.TemporaryDirectory() as folder:
        common = {"output_dir": folder, "chat_template_path": TEMPLATE, "save_strategy": "no", "seed": seed}
        config = SFTConfig(**common, num_train_epochs=1, learning_rate=2e-4, assistant_only_loss=True)
        rows = [demonstration(*pair, calls=index % 2) for index, pair in enumerate(warm_up)]
        trainer = SFTTrainer(MODEL, config, train_dataset=rows)
        trainer.train()
        examine("After SFT", trainer, held_out)

        sizes = {"per_device_train_batch_size": 24, "num_generations": 8, "max_completion_length": 64}
        config = GRPOConfig(**common, **sizes, max_steps=6, learning_rate=2e-5, logging_steps=1)
        trainer = GRPOTrainer(trainer.model, is_right, config, [problem(*pair) for pair in practice], tools=[multiply])
        trainer.train()
        examine("After GRPO", trainer, held_out)


if __name__ == "__main__":
    main()
