"""The reward function that the manual's commands use, as `--reward_funcs examples/my_rewards.py:last_number`."""

import re


def last_number(completions, solution):
    """Score 1 if the last number in a reply is the row's solution, and 0 otherwise."""
    numbers = [re.findall(r"-?\d+", messages[-1]["content"]) for messages in completions]
    return [found[-1:] == [expected] for found, expected in zip(numbers, solution, strict=True)]
