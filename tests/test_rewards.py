import inspect
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import trl.rewards

from burnish import rewards
from burnish.rewards import accuracy_reward, think_format_reward

ANSWERS = [
    r"\boxed{4}",
    r"\boxed{4.0}",
    r"\boxed{4 cm}",
    r"\boxed{4\text{ cm}}",
    r"\boxed{\$4}",
    r"\boxed{3} or \boxed{4}",
    r"\boxed{3} no wait, it is \boxed{4}",
    r"\boxed{4} final answer is $3$",
    r"\boxed{4",
    r"\boxed{1,000}",
    r"\boxed{50\%}",
    r"\boxed{\frac12}",
    r"\boxed{\frac{2}{4}}",
    r"\boxed{x+1}",
    "4",
    "$4$",
    "The answer is 4",
    "answer: $4$",
    "the final answer is $4$. I hope",
    "",
]
SOLUTIONS = ["4", "1000", r"\frac{1}{2}", "$1+x$", "8/2 = 4 so\n#### 4", r"$\frac12$ or 4", "hello", ""]


def chats(texts):
    return [[{"role": "assistant", "content": text}] for text in texts]


@pytest.mark.parametrize("name", rewards.__all__)
def test_signatures_are_trls(name):
    ours, theirs = (inspect.signature(getattr(module, name)).parameters.values() for module in (rewards, trl.rewards))
    assert [(p.name, p.kind, p.default) for p in ours] == [(p.name, p.kind, p.default) for p in theirs]


def test_accuracy_matches_trl_in_rewards_and_logged_columns():
    texts, solutions = map(list, zip(*itertools.product(ANSWERS, SOLUTIONS), strict=True))
    ours, theirs = {}, {}
    expected = trl.rewards.accuracy_reward(chats(texts), solutions, log_extra=theirs.__setitem__)
    assert set(expected) == {0.0, 1.0, None}
    assert accuracy_reward(chats(texts), solutions, log_extra=ours.__setitem__) == expected
    assert ours == theirs


def test_think_format_matches_trl():
    texts = ["".join(parts) for parts in itertools.product(["<think>", "</think>", "a\n", ""], repeat=4)]
    expected = trl.rewards.think_format_reward(chats(texts))
    assert set(expected) == {0.0, 1.0}
    assert think_format_reward(chats(texts)) == think_format_reward(texts) == expected


def test_accuracy_takes_plain_strings_and_numeric_solutions():
    texts = [rf"\boxed{{{answer}}}" for answer in ("4", "0", "-2.5", "0.00001", "1", "7", "4")]
    assert accuracy_reward(texts, [4, 0, -2.5, 1e-5, 1e-5, np.int64(7), None]) == [1, 1, 1, 1, 0, 1, None]


def test_accuracy_works_off_the_main_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(accuracy_reward, [r"\boxed{4}", r"\boxed{5}"], ["4", "4"]).result() == [1.0, 0.0]
