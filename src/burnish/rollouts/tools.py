"""Answers the calls of one turn. Whatever goes wrong becomes a result for the model to read, and is counted."""

import asyncio
import inspect
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from numbers import Number
from typing import Any

from burnish.chat.messages import UNNAMED
from burnish.chat.parsing.arguments import conformed
from burnish.rollouts.background import CallError, CallTimeoutError
from burnish.rollouts.contents import Content, as_content, shortened
from burnish.rollouts.environments import EnvironmentInstance, EnvironmentPool
from burnish.rollouts.user_functions import copied, locate_exception
from burnish.runtime.logs import log
from burnish.runtime.redaction import redacted
from burnish.runtime.threads import NeedsTrainingThread

FAILURES = ("malformed", "unknown_tool", "bad_arguments", "exception", "timeout")
CONVERSIONS = ("non_text", "truncated")  # results that the model reads in another form than they had


class _FailedCallError(Exception):
    """A tool call failed. Its arguments are one of FAILURES, and what the model is told."""


@dataclass
class ToolCaller:
    """Makes the tool calls of one episode, and counts how they went."""

    pool: EnvironmentPool
    instance: EnvironmentInstance
    seconds: float | None
    max_length: int | None  # characters in a result
    reported: set[tuple[str, str]]  # the failures that the user has been told of in this run
    counts: Counter[str] = field(default_factory=Counter)
    _in_order: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def answer(self, turn: dict[str, Any]) -> list[dict[str, Any]]:
        """Return a tool message for each call, then for each malformed one. Only async tools run concurrently."""
        answers = [asyncio.create_task(self._answer(**call["function"])) for call in turn.get("tool_calls", ())]
        try:
            results = await asyncio.gather(*answers)
        except NeedsTrainingThread:  # the episode begins again, so none of its calls may be left running
            await asyncio.gather(*answers, return_exceptions=True)
            raise
        for attempt in turn.get("invalid_tool_calls", ()):
            result = self._error_result("malformed", f"The tool call could not be read: {attempt['error']}")
            results.append(self._message(UNNAMED, result))
        self.counts["call"] += len(results)
        return results

    def without_images(self, answers: list[dict[str, Any]], error: Exception) -> list[dict[str, Any]]:
        def explained(answer: dict[str, Any]) -> dict[str, Any]:
            return answer | {"content": self._error_result("exception", f"The image cannot be shown: {error}")}

        return [answer if isinstance(answer["content"], str) else explained(answer) for answer in answers]

    async def _answer(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            return self._message(name, await self._call(name, arguments))
        except _FailedCallError as failure:
            return self._message(name, self._error_result(*failure.args))

    async def _call(self, name: str, arguments: dict[str, Any]) -> Content:
        if name not in self.pool.schemas:
            raise _FailedCallError("unknown_tool", f"Tool {name} not found. Use {', '.join(self.pool.schemas)}.")
        function = self.pool.function(name, self.instance)
        call = partial(function, **_checked(function, self.pool.schemas[name], copied(arguments)))
        try:
            async with nullcontext() if inspect.iscoroutinefunction(function) else self._in_order:
                result = await self.pool.call_tool(name, self.instance, call, self.seconds)
            return self._content(result)
        except CallError as failure:
            self._report(name, "exception", f"raised {locate_exception(failure.error)}")
            raise _FailedCallError("exception", str(failure.error) or type(failure.error).__name__) from None
        except CallTimeoutError:
            self._report(name, "timeout", f"took over tool_timeout={self.seconds:g} seconds")
            raise _FailedCallError("timeout", f"The tool timed out after {self.seconds:g} seconds.") from None

    def _content(self, result: Any) -> Content:
        if (content := as_content(result)) is not None:
            return content
        try:
            text = str(result)
        except Exception as error:  # as for an integer of thousands of digits
            raise CallError(error) from None
        self.counts["non_text"] += not isinstance(result, Number)
        return as_content(text) or ""

    def _error_result(self, failure: str, message: str) -> Content:
        self.counts.update(("failure", failure))
        return str({"error": redacted(message, keep_queries=True)})

    def _message(self, name: str, content: Content) -> dict[str, Any]:
        short = self.max_length and shortened(content, self.max_length)
        self.counts["truncated"] += bool(short)
        return {"role": "tool", "name": name, "content": short or content}

    def _report(self, name: str, failure: str, description: str) -> None:
        """Warn once of a failure, since a broken tool would otherwise look like a model that learns nothing."""
        if (name, failure) not in self.reported:
            self.reported.add((name, failure))
            log.warning(
                "Tool %s %s. The model is told, and tools/%s_frequency counts these.", name, description, failure
            )


def _checked(function: Callable[..., Any], schema: dict[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments in the types that the tool declares."""
    declared, signature = schema["function"]["parameters"]["properties"], inspect.signature(function)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise _FailedCallError("bad_arguments", f"Wrong arguments: {error}.") from None
    for name, value in arguments.items():
        if name in declared and not (value is None and signature.parameters[name].default is None):
            try:
                arguments[name] = conformed(value, declared[name])
            except ValueError as error:
                raise _FailedCallError("bad_arguments", f"The argument {name} {error}.") from None
    return arguments
