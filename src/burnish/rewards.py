"""Ready-made reward functions, with TRL's names and signatures. A completion is a string or a list of messages."""

import threading
from collections.abc import Callable
from decimal import Decimal
from numbers import Real
from typing import Any

from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify

__all__ = ["accuracy_reward", "think_format_reward"]

# A bare number somewhere in the working is not an answer: it has to be boxed, or announced and set as LaTeX.
_ANSWER = LatexExtractionConfig(
    try_extract_without_anchor=False,
    boxed_match_priority=0,
    normalization_config=LatexNormalizationConfig(units=True),
)
_TIMEOUT_SECONDS = 5


def accuracy_reward(
    completions: list[Any],
    solution: list[Any],
    log_extra: Callable[[str, list[Any]], None] | None = None,
    **kwargs: Any,
) -> list[float | None]:
    """1.0 where the completion's `\\boxed{}` answer equals the solution mathematically, and 0.0 elsewhere.

    A solution is a number, or text that holds a number or LaTeX. One that cannot be parsed gives None.
    """
    # math-verify times out by signal, which only the main thread may ask for.
    timeout = _TIMEOUT_SECONDS if threading.current_thread() is threading.main_thread() else None
    rewards: list[float | None] = []
    golds, answers = [], []
    for completion, expected in zip(completions, solution, strict=True):
        gold = parse(_solution_text(expected), parsing_timeout=timeout)
        golds.append(str(gold) if gold else "[unparseable]")
        if not gold:
            answers.append("[skipped]")
            rewards.append(None)
            continue
        answer = parse(_content(completion), [_ANSWER], extraction_mode="first_match", parsing_timeout=timeout)
        answers.append(str(answer) if answer else "[unparseable]")
        rewards.append(float(verify(gold, answer, timeout_seconds=timeout)))
    if log_extra is not None:
        log_extra("solution", list(solution))
        log_extra("gold_parsed", golds)
        log_extra("answer_parsed", answers)
    return rewards


def think_format_reward(completions: list[Any], **kwargs: Any) -> list[float]:
    """1.0 where the completion opens with `<think>`, closes it with `</think>`, and never opens it again."""
    texts = map(_content, completions)
    return [float(text.startswith("<think>") and text.count("<think>") == 1 and "</think>" in text) for text in texts]


def _content(completion: Any) -> str:
    return completion if isinstance(completion, str) else completion[0].get("content") or ""


def _solution_text(solution: Any) -> str:
    if isinstance(solution, Real) and "e" in str(solution) and not isinstance(solution, bool):
        return format(Decimal(str(solution)), "f")  # math-verify would read 1e-05 as 1
    return "" if solution is None else str(solution)
