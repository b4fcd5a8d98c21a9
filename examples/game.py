"""A game of several turns: the model guesses a digit, and the environment answers as the user.

python examples/game.py [MODEL] [--steps 10]
"""

import argparse
import random
import re

from burnish import GRPOConfig, GRPOTrainer, responder


class GuessTheDigit:
    def reset(self, seed):
        """The episodes of a group get the same seed, so they are compared on the same secret."""
        self.secret, self.guesses = random.Random(seed).randint(1, 9), []
        return "I am thinking of a number from 1 to 9. Guess it. Reply with one digit."

    @responder
    def respond(self, messages):
        digit = re.search(r"\d", messages[-1]["content"])
        if not digit:
            return "Reply with one digit."
        self.guesses.append(guess := int(digit[0]))
        if guess == self.secret:
            return None
        return "Higher." if guess < self.secret else "Lower."

    def get_reward(self):
        """One for a win, and a little for each different guess, to learn from at first."""
        return (self.secret in self.guesses) + 0.1 * len(set(self.guesses))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--output_dir", default="player")
    args = parser.parse_args()
    config = GRPOConfig(
        args.output_dir,
        max_steps=args.steps,
        max_turns=4,
        max_completion_length=96,
        per_device_train_batch_size=16,
        learning_rate=2e-5,
        logging_steps=1,
        save_strategy="no",
    )
    trainer = GRPOTrainer(args.model, args=config, environment_factory=GuessTheDigit)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
