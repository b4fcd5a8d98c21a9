"""Teach a vision-language model made-up names for colours, which it can only tell apart by looking.

python examples/image_questions.py [MODEL] [--steps 8]
"""

import argparse
import random
import tempfile

from PIL import Image, ImageDraw
from transformers import AutoProcessor

from burnish import Sampler, SamplingParams, SFTConfig, SFTTrainer

NAMES = {"red": "Ember", "blue": "Harbour"}
QUESTION = "Which team's flag is this?"


def make_rows(count, rng):
    rows = []
    for colour in list(NAMES) * (count // len(NAMES)):
        image, left, top = Image.new("RGB", (96, 96), "white"), rng.randrange(40), rng.randrange(40)
        ImageDraw.Draw(image).ellipse([left, top, left + 50, top + 50], fill=colour)
        prompt = [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": QUESTION}]}]
        rows.append({"prompt": prompt, "completion": [{"role": "assistant", "content": NAMES[colour]}]})
    return rows


def examine(title, trainer, rows):
    chat = trainer.chat
    greedy = SamplingParams(max_tokens=6, temperature=0, stop_tokens=chat.stop_tokens)
    groups = Sampler(trainer.learner.policy).generate([chat.prompt(row["prompt"]) for row in rows], greedy)
    replies = [chat.decode(completion.tokens).strip() for [completion] in groups]
    right = sum(reply == row["completion"][0]["content"] for reply, row in zip(replies, rows, strict=True))
    print(f"\n{title}: {right} of {len(rows)} held-out images right: {replies}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--steps", type=int, default=8)
    args, rng = parser.parse_args(), random.Random(0)
    held_out = make_rows(4, rng)
    processor = AutoProcessor.from_pretrained(args.model, do_image_splitting=False)  # one tile for each image

    with tempfile.TemporaryDirectory() as folder:
        sizes = {"max_steps": args.steps, "per_device_train_batch_size": 2, "train_sampling_strategy": "sequential"}
        config = SFTConfig(folder, **sizes, learning_rate=5e-5, logging_steps=4, save_strategy="no")
        trainer = SFTTrainer(args.model, config, train_dataset=make_rows(24, rng), processing_class=processor)
        examine("Before", trainer, held_out)
        trainer.train()
        examine("After", trainer, held_out)


if __name__ == "__main__":
    main()
