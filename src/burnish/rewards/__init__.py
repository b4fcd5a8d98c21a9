"""Ready-made reward functions, with TRL's names and signatures.

Those that read text judge the assistant's last turn, from its very start, whatever form the completion has.
"""

import math
import os
import threading
from collections.abc import Callable
from typing import Any

from math_verify import verify

from burnish.errors import InputError
from burnish.rewards.completions import END_THINK, THINK, FinalTurn, read_replies
from burnish.rewards.solutions import parse_answer, parse_solution
from burnish.runtime.threads import claim_training_thread

__all__ = [
    "accuracy_reward",
    "get_cosine_scaled_reward",
    "get_repetition_penalty_reward",
    "get_soft_overlong_punishment",
    "reasoning_accuracy_reward",
    "think_format_reward",
]

_TIMEOUT_SECONDS = 5


def accuracy_reward(
    completions: list[Any],
    solution: list[Any],
    log_extra: Callable[[str, list[Any]], None] | None = None,
    **kwargs: Any,
) -> list[float | None]:
    """Give 1.0 where the completion's `\\boxed{}` answer equals the solution mathematically, and 0.0 elsewhere.

    A solution is a number, a bare final answer in LaTeX, or a worked solution. One that cannot be parsed gives None.
    """
    replies = read_replies(completions, kwargs.get("prompts"))
    return _judge([reply.text if reply.answer is None else reply.answer for reply in replies], solution, log_extra)


def reasoning_accuracy_reward(
    completions: list[Any],
    solution: list[Any],
    reasoning_delimiters: list[str] | None = None,
    log_extra: Callable[[str, list[Any]], None] | None = None,
    **kwargs: Any,
) -> list[float | None]:
    """Apply `accuracy_reward` to what follows `</think>`, or one of `reasoning_delimiters`.

    A completion that never ends its reasoning gets 0.0.
    """
    given = [END_THINK] if reasoning_delimiters is None else reasoning_delimiters
    delimiters = [given] if isinstance(given, str) else given
    replies = read_replies(completions, kwargs.get("prompts"))
    return _judge([_after_reasoning(reply, delimiters) for reply in replies], solution, log_extra)


def think_format_reward(completions: list[Any], **kwargs: Any) -> list[float]:
    """Give 1.0 where the reply opens with `<think>`, closes it with `</think>`, and never opens it again."""
    texts = [reply.text for reply in read_replies(completions, kwargs.get("prompts"))]
    return [float(text.startswith(THINK) and text.count(THINK) == 1 and END_THINK in text) for text in texts]


def get_soft_overlong_punishment(max_completion_len: int, soft_punish_cache: int) -> Callable[..., list[float]]:
    """Make a reward that falls from 0 to -1 over the last `soft_punish_cache` tokens (arXiv:2503.14476, eq. 13)."""
    if max_completion_len < 1 or soft_punish_cache < 0:
        raise InputError("max_completion_len must be 1 or more, and soft_punish_cache 0 or more.")

    def soft_overlong_punishment_reward(completion_ids: list[list[int]], **kwargs: Any) -> list[float]:
        free = max_completion_len - soft_punish_cache
        return [
            0.0 if length <= free else -1.0 if length > max_completion_len else (free - length) / soft_punish_cache
            for length in map(len, completion_ids)
        ]

    return soft_overlong_punishment_reward


def get_cosine_scaled_reward(
    max_len: int,
    min_value_wrong: float = -1.0,
    max_value_wrong: float = -0.5,
    min_value_correct: float = 0.5,
    max_value_correct: float = 1.0,
) -> Callable[..., list[float | None]]:
    """Shape `accuracy_reward` to favour short right answers and long wrong ones (arXiv:2502.03373, C.1).

    Over `max_len` tokens a right answer's reward follows a cosine from its max to its min, a wrong one's the reverse.
    """
    if max_len < 1:
        raise InputError(f"max_len must be 1 or more, not {max_len}.")

    def scaled(correct: float, length: int) -> float:
        short, long = (max_value_correct, min_value_correct) if correct else (min_value_wrong, max_value_wrong)
        return long + (short - long) * (1 + math.cos(math.pi * min(length / max_len, 1))) / 2

    def cosine_scaled_reward(
        completions: list[Any], solution: list[Any], completion_ids: list[list[int]], **kwargs: Any
    ) -> list[float | None]:
        judged = zip(accuracy_reward(completions, solution, prompts=kwargs.get("prompts")), completion_ids, strict=True)
        return [None if correct is None else scaled(correct, len(ids)) for correct, ids in judged]

    return cosine_scaled_reward


def get_repetition_penalty_reward(ngram_size: int = 3, max_penalty: float = -1.0) -> Callable[..., list[float]]:
    """Make a reward of `max_penalty` times the share of token n-grams that are repeats (arXiv:2502.03373, C.2)."""
    if ngram_size < 1 or max_penalty > 0:
        raise InputError("ngram_size must be 1 or more, and max_penalty 0 or less.")

    def penalty(ids: list[int]) -> float:
        ngrams = [tuple(ids[start : start + ngram_size]) for start in range(len(ids) - ngram_size + 1)]
        return (1 - len(set(ngrams)) / len(ngrams)) * max_penalty if ngrams else 0.0

    def repetition_penalty_reward(completion_ids: list[list[int]], **kwargs: Any) -> list[float]:
        return list(map(penalty, completion_ids))

    return repetition_penalty_reward


def _after_reasoning(reply: FinalTurn, delimiters: list[str]) -> str | None:
    """Return the text after the reasoning. A parser has already taken the template's own delimiter away."""
    text = reply.text if reply.answer is None else reply.answer
    return next((text.rpartition(each)[2] for each in delimiters if each in text), reply.answer or None)


def _judge(
    texts: list[str | None], solution: list[Any], log_extra: Callable[[str, list[Any]], None] | None
) -> list[float | None]:
    claim_training_thread()
    # math-verify times out by signal, which only the main thread may ask for. On Windows it starts a process instead,
    # which always fails, so that nothing would be parsed.
    has_alarm = os.name == "posix" and threading.current_thread() is threading.main_thread()
    timeout = _TIMEOUT_SECONDS if has_alarm else None
    rewards: list[float | None] = []
    golds, answers = [], []
    for text, expected in zip(texts, solution, strict=True):
        if text is None:
            golds.append("[incomplete reasoning]")
            answers.append("[incomplete reasoning]")
            rewards.append(0.0)
            continue
        gold = parse_solution(expected, timeout)
        golds.append(str(gold.readings) if gold.readings else "[unparseable]")
        if not gold.readings:
            answers.append("[skipped]")
            rewards.append(None)
            continue
        answer = parse_answer(text, gold.drops_units, timeout)
        answers.append(str(answer) if answer else "[unparseable]")
        rewards.append(float(verify(gold.readings, answer, timeout_seconds=timeout)))
    if log_extra is not None:
        log_extra("solution", list(solution))
        log_extra("gold_parsed", golds)
        log_extra("answer_parsed", answers)
    return rewards
