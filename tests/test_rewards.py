import inspect
import itertools
import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import trl.rewards

from burnish import rewards
from burnish.cli.user_code import RewardArguments, find_reward
from burnish.errors import InputError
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


def test_latex_without_braces_is_a_repair_of_trl():
    given = chats([r"\boxed{\frac12}"]), [r"\frac{1}{2}"]
    assert (accuracy_reward(*given), trl.rewards.accuracy_reward(*given)) == ([1.0], [0.0])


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


@pytest.mark.parametrize("delimiters", [None, ["</a>", "</think>"]])
def test_reasoning_accuracy_matches_trl_in_rewards_and_logged_columns(delimiters):
    pieces = itertools.product([r"\boxed{4}", r"\boxed{5}", "</think>", "</a>"], repeat=3)
    whole = ["".join(parts) for parts in pieces] + [
        r"</a>\boxed{5}</think>\boxed{4}",
        r"</think>\boxed{4}</a>\boxed{5}",
    ]
    texts, solutions = map(list, zip(*itertools.product(whole, ["4", "hello"]), strict=True))
    ours, theirs = {}, {}
    expected = trl.rewards.reasoning_accuracy_reward(chats(texts), solutions, delimiters, theirs.__setitem__)
    assert set(expected) == {0.0, 1.0, None}
    assert rewards.reasoning_accuracy_reward(chats(texts), solutions, delimiters, ours.__setitem__) == expected
    assert ours == theirs


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("get_soft_overlong_punishment", (12, 5)),
        ("get_soft_overlong_punishment", (12, 0)),
        ("get_cosine_scaled_reward", (12,)),
        ("get_cosine_scaled_reward", (9, -3.0, -2.0, 0.1, 4.0)),
        ("get_repetition_penalty_reward", ()),
        ("get_repetition_penalty_reward", (1, -0.5)),
    ],
)
def test_factories_match_trl(name, arguments):
    rng = np.random.default_rng(0)
    given = {
        "completions": chats(rng.choice(ANSWERS, 60).tolist()),
        "solution": rng.choice(["4", "4", "hello"], 60).tolist(),
        "completion_ids": [rng.integers(2, size=length % 20).tolist() for length in range(60)],
    }
    ours, theirs = (getattr(module, name)(*arguments) for module in (rewards, trl.rewards))
    assert len(set(theirs(**given))) > 1
    assert ours(**given) == pytest.approx(theirs(**given))
    assert ours.__name__ == theirs.__name__


def test_every_stock_reward_of_trl_is_here():
    assert set(rewards.__all__) == {name for name in trl.rewards.__all__ if callable(getattr(trl.rewards, name))}


def test_stock_rewards_take_arguments_on_the_command_line():
    assert find_reward("get_repetition_penalty_reward")([[1] * 4]) == [-0.5]
    assert find_reward("get_repetition_penalty_reward(1, max_penalty=-0.4)")([[1] * 2]) == [-0.2]
    assert find_reward("reasoning_accuracy_reward(reasoning_delimiters=['#'])")([r"#\boxed{4}"], ["4"]) == [1]
    assert RewardArguments(["accuracy_reward"], "org/judge").trainer_arguments() == {
        "reward_funcs": ["org/judge", accuracy_reward]
    }


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("get_cosine_scaled_reward", "max_len"),
        ("get_cosine_scaled_reward(0)", "1 or more"),
        ("get_cosine_scaled_reward(len('a'))", "as literals"),
        ("get_repetition_penalty_reward(max_penalty=1)", "0 or less"),
        ("accuracy_reward(strict=True)", "only its own options"),
        ("org/judge", "--reward_model_name_or_path"),
    ],
)
def test_a_wrong_call_on_the_command_line_is_refused(spec, message):
    with pytest.raises(InputError, match=message):
        find_reward(spec)


def test_answers_are_judged_on_windows(monkeypatch):
    """There, math-verify's time limit starts a process with a function that cannot be sent to one."""
    windows = SimpleNamespace(name="nt")
    monkeypatch.setattr("math_verify.utils.os", windows)
    monkeypatch.setattr("burnish.rewards.os", windows)
    monkeypatch.setattr("multiprocessing.Process", multiprocessing.get_context("spawn").Process)
    assert accuracy_reward([r"\boxed{2}", r"\boxed{3}"], ["2", "2"]) == [1.0, 0.0]
