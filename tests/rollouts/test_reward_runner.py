import asyncio
import copy
import functools
import sys
import threading
from fractions import Fraction

import numpy as np
import pytest
import torch

from burnish.errors import InputError
from burnish.rollouts.rewards import Rewards


def batch(*, chat=False, **columns):
    """Two rows of two samples. A group shares its prompt and column objects, as it does in training."""
    first, second = ([{"role": "user", "content": text}] if chat else text for text in ("1+1?", "2+2?"))
    texts = ["2", "30", "four {0} [bold]", "44"]
    return {
        "prompts": [first, first, second, second],
        "completions": [[{"role": "assistant", "content": text}] for text in texts] if chat else texts,
        "completion_ids": [[1], [2, 3], [4, 5, 6], [7]],
        "columns": {"solution": ["two", "two", "4.0", "4.0"]} | columns,
        "labels": ["line 1 of a.jsonl"] * 2 + ["line 7 of a.jsonl"] * 2,
    }


def length(completion_ids):
    return [len(ids) for ids in completion_ids]


def failure(func, **options):
    with pytest.raises(InputError) as caught:
        Rewards(func).score(**batch(**options))
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_a_column_in_another_case_reaches_the_parameter_that_asks_for_it():
    def named(level):
        return level

    def optional(level=None, **kwargs):
        return [a + b for a, b in zip(level, kwargs["Level"], strict=True)]

    assert Rewards([named, optional]).score(**batch(Level=[1, 2, 3, 4])).values.T.tolist() == [
        [1, 2, 3, 4],
        [2, 4, 6, 8],
    ]
    assert Rewards(named).score(**batch(Level=[0] * 4, level=[5] * 4)).values.T.tolist() == [[5] * 4]
    assert "requires 'level'" in failure(named, Level=[0] * 4, LEVEL=[5] * 4)


def test_a_function_gets_every_argument_by_keyword():
    seen = {}

    def spy(**kwargs):
        seen.update(kwargs)
        return [0] * 4

    rewards, given = Rewards(spy), batch(level=[1, 1, 2, 2], completion=["x"] * 4)
    rewards.trainer_state = state = object()
    rewards.score(**given)
    assert callable(seen.pop("log_metric"))
    assert callable(seen.pop("log_extra"))
    assert seen == {key: given[key] for key in ("prompts", "completions", "completion_ids")} | {
        "solution": given["columns"]["solution"],
        "level": [1, 1, 2, 2],
        "trainer_state": state,
    }


def test_every_kind_of_callable_is_named_and_gets_only_what_it_takes():
    async def scaled(completion_ids, scale):
        return [scale * len(ids) for ids in completion_ids]

    class Judge:
        async def __call__(self, completion_ids):
            return length(completion_ids)

    @functools.wraps(length)
    def passes_on(*args, **kwargs):
        return length(*args, **kwargs)

    @functools.wraps(len)
    def per_sample(completion_ids):
        return list(map(len, completion_ids))

    funcs = [length, functools.partial(scaled, scale=2), Judge(), lambda completion_ids: scaled(completion_ids, 3)]
    rewards = Rewards([*funcs, passes_on, per_sample])
    assert rewards.names == ["length", "scaled", "Judge", "<lambda>", "length_2", "len"]
    assert rewards.weights.tolist() == [1] * 6
    np.testing.assert_array_equal(rewards.score(**batch()).values, np.outer([1, 2, 3, 1], [1, 2, 1, 3, 1, 1]))


def test_a_numbered_name_never_takes_another_functions():
    def length_2(): ...

    assert Rewards([length, length, length_2]).names == ["length", "length_3", "length_2"]


@pytest.mark.parametrize(
    "result",
    [
        (1, 0, 1, 0),
        [True, False, np.True_, np.False_],
        np.array([1, 0, 1, 0]),
        torch.tensor([1.0, 0, 1, 0], dtype=torch.bfloat16, requires_grad=True),
        [torch.tensor(1.0), np.float32(0), Fraction(1), 0.0],
    ],
)
def test_results_of_any_numeric_type(result):
    values = Rewards(lambda: result).score(**batch()).values
    assert values.dtype == np.float64
    assert values.tolist() == [[1], [0], [1], [0]]


def test_none_means_does_not_apply():
    values = Rewards(lambda: [0.35, None, 1, None]).score(**batch()).values
    np.testing.assert_array_equal(values[:, 0], [0.35, np.nan, 1, np.nan])


def test_logged_metrics_are_averaged_and_last_one_batch():
    def logs(log_metric, log_extra, completions):
        log_metric("hits", 1)
        log_metric("hits", torch.tensor(2.0))
        log_extra("text", completions)
        return [0] * 4

    rewards = Rewards(logs)
    for _ in range(2):
        scored = rewards.score(**batch())
        assert (scored.metrics, scored.extra) == ({"hits": 1.5}, {"text": batch()["completions"]})


def test_edits_reach_neither_the_next_function_nor_the_rows_nor_the_rest_of_the_group():
    def vandal(prompts, completions, completion_ids, tags):
        prompts[0].append(completions[0][0])
        completions[1][0]["content"] = ""
        completion_ids.pop()
        tags[0]["seen"].append(1)
        return [len(prompt) for prompt in prompts]

    def witness(prompts, completions, completion_ids, tags):
        assert [prompts, completions, completion_ids] == list(before.values())[:3]
        assert tags == before["columns"]["tags"]
        return [0] * 4

    given = batch(chat=True, tags=[{"seen": []}] * 4)
    before = copy.deepcopy(given)
    assert Rewards([vandal, witness]).score(**given).values[:, 0].tolist() == [2, 1, 1, 1]
    assert given == before


def test_async_functions_overlap_on_one_lasting_loop_even_inside_a_running_one():
    barrier, loops = asyncio.Barrier(2), set()

    async def meets():
        loops.add(asyncio.get_running_loop())
        await asyncio.wait_for(barrier.wait(), 10)
        return [1] * 4

    def on_main_thread():
        return [threading.current_thread() is threading.main_thread()] * 4

    async def notebook():
        return rewards.score(**batch())

    rewards = Rewards([meets, on_main_thread, meets])
    assert rewards.score(**batch()).values.sum() == asyncio.run(notebook()).values.sum() == 12
    assert len(loops) == 1


def test_a_failure_cancels_the_functions_still_running():
    cancelled = threading.Event()

    async def slow():
        try:
            await asyncio.sleep(30)
        except asyncio.CancelledError:
            cancelled.set()

    async def quits():
        sys.exit(3)

    assert "quits raised RuntimeError: SystemExit(3)" in failure([slow, quits])
    assert cancelled.wait(10)


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -np.inf, "1.0", [1.0], 1j])
@pytest.mark.parametrize("chat", [False, True])
def test_a_bad_value_names_the_function_and_the_sample(value, chat):
    def judge():
        return [0, None, value, 1]

    expected = f"judge returned {value!r} for line 7 of a.jsonl (completion 'four {{0}} [bold]')"
    assert expected in failure(judge, chat=chat)


@pytest.mark.parametrize(
    ("result", "said"),
    [(None, "None"), (1.0, "1.0"), ("good", "'good'"), ([1, 2], "a list of 2"), (np.ones(5), "a list of 5")],
)
def test_a_bad_result_names_the_function_and_the_rows(result, said):
    def judge():
        return result

    assert f"judge returned {said} for 4 completions of line 1 of a.jsonl, line 7 of a.jsonl" in failure(judge)


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("is_async", [False, True])
def test_an_exception_is_traced_to_its_line_and_sample_without_a_second_call(chat, is_async):
    calls = []

    def judge(completions, solution):
        calls.append(1)
        scores = []
        for completion, expected in zip(completions, solution, strict=True):
            scores.append(Fraction(completion[0]["content"] if chat else completion) == expected)
        return scores

    @functools.wraps(judge)
    async def later(**kwargs):
        return judge(**kwargs)

    message = failure(later if is_async else judge, chat=chat)
    assert "judge raised ValueError: Invalid literal for Fraction" in message
    assert f"({__file__}, line {judge.__code__.co_firstlineno + 4})" in message
    assert "line 7 of a.jsonl (completion 'four {0} [bold]')" in message
    assert calls == [1]


def test_an_exception_about_no_sample_names_the_batch():
    def judge(completions):
        raise KeyError("url")

    assert "was given 4 completions of line 1 of a.jsonl, line 7 of a.jsonl" in failure(judge)


@pytest.mark.parametrize(
    ("func", "columns", "said"),
    [
        (lambda completions, answer: [], ["solution"], "requires 'answer'.*solution"),
        (lambda completion: [], ["completion"], "requires 'completion'"),
        (lambda completions, /: [], [], "by position only"),
        (length, ["completions"], "column 'completions'"),
    ],
)
def test_what_cannot_be_supplied_is_refused_before_training(func, columns, said):
    with pytest.raises(InputError, match=said):
        Rewards(func).check(columns)


@pytest.mark.parametrize(
    ("funcs", "weights", "said"),
    [
        ([], None, "empty"),
        (None, None, "not callable"),
        (length, [1, 2], "reward_weights"),
        (length, [float("nan")], "reward_weights"),
        (length, 1.0, "reward_weights"),
    ],
)
def test_bad_functions_and_weights_are_refused(funcs, weights, said):
    with pytest.raises(InputError, match=said):
        Rewards(funcs, weights)
