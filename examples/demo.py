"""Teach a small model a checkable task with GRPO: name the last word of a list, and say nothing else.

python examples/demo.py [--seed 0] [--max_staleness 0] [--fp16]
"""

import argparse
import random
import tempfile

from burnish import GRPOConfig, GRPOTrainer, Sampler, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# No word of the held-out lists is ever seen in training.
TRAIN_WORDS = """apple river stone cloud tiger bread chair garden window horse candle forest pencil ocean mirror lemon
bridge rabbit castle button hammer island jacket ladder needle orange pillow rocket silver tunnel""".split()  # noqa: SIM905
HELD_OUT_WORDS = """basket cherry desert engine feather guitar honey kitchen lion market planet queen
shadow table valley winter wagon copper dragon flower""".split()  # noqa: SIM905


def make_rows(words, count, rng):
    rows = []
    for _ in range(count):
        chosen = rng.sample(words, rng.randint(3, 5))
        question = f"Reply with only the last word of this list: {', '.join(chosen)}"
        rows.append({"prompt": [{"role": "user", "content": question}], "word": chosen[-1]})
    return rows


def is_right(reply, word):
    return reply.strip(" .\"'\n").lower() == word


def last_word(completions, word, **kwargs):
    """Full marks for the word alone. A reply that holds it among others earns a share, to learn from at first."""
    replies = [completion[0]["content"] for completion in completions]
    return [
        is_right(reply, w) + (w in reply.lower()) / len(reply.split() or " ")
        for reply, w in zip(replies, word, strict=True)
    ]


def examine(title, trainer, rows):
    chat = trainer.chat
    greedy = SamplingParams(max_tokens=16, temperature=0, stop_tokens=chat.stop_tokens)
    groups = Sampler(trainer.learner.policy).generate([chat.prompt(row["prompt"]).tokens for row in rows], greedy)
    replies = [chat.decode(completion.tokens) for [completion] in groups]
    right = sum(is_right(reply, row["word"]) for reply, row in zip(replies, rows, strict=True))
    print(f"\n{title}: {right / len(rows):.0%} of {len(rows)} held-out lists right")
    for row, reply in zip(rows[:4], replies, strict=False):
        print(f"  {row['prompt'][0]['content']}\n    -> {reply!r}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--max_staleness", type=int, default=0)
    parser.add_argument("--fp16", action="store_true", default=None)
    args = parser.parse_args()
    held_out = make_rows(HELD_OUT_WORDS, 100, random.Random(0))

    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            output_dir=folder,
            max_steps=24,
            learning_rate=3e-5,
            per_device_train_batch_size=64,
            num_generations=8,
            max_completion_length=8,
            logging_steps=2,
            save_strategy="no",
            seed=args.seed,
            max_staleness=args.max_staleness,
            fp16=args.fp16,
        )
        trainer = GRPOTrainer(MODEL, last_word, config, make_rows(TRAIN_WORDS, 400, random.Random(args.seed)))
        examine("Before", trainer, held_out)
        trainer.train()
        examine("After", trainer, held_out)


if __name__ == "__main__":
    main()
