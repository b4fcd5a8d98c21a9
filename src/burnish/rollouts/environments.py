"""Checks the user's tools and environments, describes them to the model, and pools the instances that episodes use."""

import inspect
import reprlib
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import suppress
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from transformers.utils import get_json_schema

from burnish.data.schema.tools import ToolSchemas
from burnish.errors import InputError
from burnish.rollouts import background, user_functions
from burnish.rollouts.background import CallError, CallTimeoutError, Worker, call_with_timeout, run
from burnish.rollouts.signal_calls import call_on_main_thread, call_on_worker
from burnish.rollouts.user_functions import locate_exception
from burnish.runtime.logs import warn_once
from burnish.runtime.threads import NeedsTrainingThread

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])
_MARK = "_burnish_responder"
_HOOKS = ("reset", "get_reward")


def responder(method: Function) -> Function:
    """Marks the method of an environment that answers each assistant turn that calls no tool. It is not a tool.

    It is given the conversation so far, and returns the user's next message, or None to end the episode.
    """
    setattr(method, _MARK, True)
    return method


class Environments:
    """Holds a pool for each name that the column `environment` may hold, or a single one under the name None."""

    def __init__(self, tools: Any, factories: Any, seconds: float | None) -> None:
        tools = list(tools) if isinstance(tools, list | tuple) else [] if tools is None else [tools]
        if strays := [tool for tool in tools if not callable(tool)]:
            raise InputError(f"tools has {reprlib.repr(strays[0])}, which cannot be called. Give a list of functions.")
        named = dict(factories) if isinstance(factories, Mapping) else {None: factories}
        if factories is not None and not (named and all(map(callable, named.values()))):
            raise InputError(
                f"environment_factory is {reprlib.repr(factories)}. Give a class, a function that makes an "
                "environment, or a dict of those."
            )
        self.pools = {name: EnvironmentPool(tools, factory, seconds) for name, factory in named.items()}
        schemas = {name: list(pool.schemas.values()) for name, pool in self.pools.items()}
        self.tool_schemas = ToolSchemas(schemas, extends_prompts=factories is not None)
        self.reward_names = list(dict.fromkeys(pool.name for pool in self.pools.values() if pool.has_reward))


class EnvironmentInstance:
    """One environment, or none, with a thread of its own, since some objects work only on the thread that made them."""

    def __init__(self) -> None:
        self.environment: Any = None
        self.is_on_main_thread = False  # instead of its own
        self._worker, self._num_unfinished = Worker(), 0

    @property
    def is_tainted(self) -> bool:
        """Whether a call was given up, and so may yet change the environment. Ask only between calls."""
        return self._num_unfinished > 0

    async def call(self, call: Callable[[], Any], seconds: float | None, *, on_main_thread: bool = False) -> Any:
        """Make a call. Raise `NeedsTrainingThread` if it uses signals, which it could do on the main thread."""
        self._num_unfinished += 1
        try:
            if inspect.iscoroutinefunction(call) or not background.can_use_main_thread():
                result = await call_with_timeout(call, self._worker, seconds)
            elif on_main_thread or self.is_on_main_thread:
                result = await call_on_main_thread(call, seconds)
            else:
                result = await call_on_worker(call, self._worker, seconds)
        except (CallError, NeedsTrainingThread):
            self._num_unfinished -= 1
            raise
        except CallTimeoutError:
            self._worker = Worker()
            raise
        self._num_unfinished -= 1
        return result

    async def require(self, name: str, call: Callable[[], Any], seconds: float | None) -> Any:
        """Make a call whose failure is an error for the user to mend, and not a result for the model to read."""
        try:
            return await self.call(call, seconds)
        except CallError as failure:
            raise InputError(f"{name} raised {locate_exception(failure.error)}. Mend it.") from failure.error
        except CallTimeoutError:
            raise InputError(f"{name} took over {seconds:g} seconds. Mend it, or raise environment_timeout.") from None


class EnvironmentPool:
    """Keeps the instances of one factory's environments, and the schemas of their methods and of the plain tools."""

    def __init__(self, tools: list[Any], factory: Callable[[], Any] | None, seconds: float | None) -> None:
        self._factory, self._idle = factory, [EnvironmentInstance()]
        self._owners = WeakValueDictionary[int, EnvironmentInstance]()  # by the id of their environment
        self._tools_with_signals, self._environments_use_signals = set[str](), False
        run(self.restarting(lambda: self.create_environment(self._idle[0], seconds)))
        first = self._idle[0].environment
        methods = {} if factory is None else _methods(first)
        self.name = type(first).__name__
        self.has_environment, self.has_reward = factory is not None, callable(getattr(first, "get_reward", None))
        if self.has_environment and not callable(getattr(first, "reset", None)):
            raise InputError(f"environment_factory makes a {self.name}, which has no reset(**row). Add that method.")
        self._reset_parameters = user_functions.parameters_of(first.reset) if self.has_environment else []
        responders = [name for name, method in methods.items() if hasattr(method, _MARK)]
        if len(responders) > 1 or set(responders) & set(_HOOKS):
            raise InputError(f"{self.name} marks {' and '.join(responders)} with @responder. Mark one other method.")
        self.responder = responders[0] if responders else None
        self._functions = {getattr(tool, "__name__", repr(tool)): tool for tool in tools}
        own = {name: method for name, method in methods.items() if name[0] != "_"}
        own = {name: method for name, method in own.items() if name not in (*_HOOKS, self.responder)}
        if len(self._functions | own) < len(tools) + len(own):
            raise InputError("Two tools have the same name, so the model could not tell them apart. Rename one.")
        self.schemas = {name: _schema(name, tool) for name, tool in (self._functions | own).items()}

    def function(self, name: str, instance: EnvironmentInstance) -> Callable[..., Any]:
        """Return the tool or the environment's method that has this name in `schemas`."""
        return self._functions[name] if name in self._functions else getattr(instance.environment, name)

    async def call_tool(
        self, name: str, instance: EnvironmentInstance, call: Callable[[], Any], seconds: float | None
    ) -> Any:
        """Call a tool. A plain one that turns out to use signals begins again on the main thread, and stays there."""
        if name not in self._functions:
            return await instance.call(call, seconds)
        if name not in self._tools_with_signals:
            with suppress(NeedsTrainingThread):
                return await instance.call(call, seconds)
            self._tools_with_signals.add(name)
            warn_once(
                f"Tool {name} uses signals, so its calls run one at a time on the main thread, and those under way "
                "begin again there. To have them run at once, leave the time limit to tool_timeout."
            )
        return await instance.call(call, seconds, on_main_thread=True)

    async def restarting(self, episode: Callable[[], Awaitable[T]]) -> T:
        """Play an episode, and again with a new environment on the main thread if the first uses signals.

        Repeating only the call would change the environment twice, and on another thread than the one that made it.
        """
        with suppress(NeedsTrainingThread):
            return await episode()
        self._environments_use_signals = True
        warn_once(
            "An environment uses signals, so its calls run one at a time on the main thread, and episodes under way "
            "begin again there. To have them run at once, leave the time limits to tool_timeout and "
            "environment_timeout."
        )
        return await episode()

    def acquire(self) -> EnvironmentInstance:
        """Take the instance that was released last. A new one has no environment until `create_environment`."""
        return self._idle.pop() if self._idle else EnvironmentInstance()

    def release(self, instance: EnvironmentInstance) -> None:
        if not instance.is_tainted:
            self._idle.append(instance)

    async def create_environment(self, instance: EnvironmentInstance, seconds: float | None) -> None:
        if self._environments_use_signals and not instance.is_on_main_thread:
            self._owners.pop(id(instance.environment), None)
            instance.environment, instance.is_on_main_thread = None, True
        if self._factory is not None and instance.environment is None:
            made = await instance.require("environment_factory", self._factory, seconds)
            if made is not None and self._owners.setdefault(id(made), instance) is not instance:
                raise InputError("environment_factory gave the same object twice. Make a new one on each call.")
            instance.environment = made

    def reset_arguments(self, row: dict[str, Any], seed: int) -> dict[str, Any]:
        """Choose the arguments of `reset`. The seed goes to a parameter of that name, unless the row has its own."""
        arguments = user_functions.wanted(row, self._reset_parameters)
        if any(parameter.name == "seed" for parameter in self._reset_parameters) and arguments.get("seed") is None:
            arguments["seed"] = seed
        return arguments

    def check(self, columns: Collection[str]) -> None:
        if self.has_environment and "environments" in columns:
            raise InputError("The column 'environments' would hide the reward functions' argument. Rename it.")
        offered = ["prompt", "seed", *columns]
        for parameter in user_functions.required(self._reset_parameters):
            if user_functions.spelling(parameter.name, offered) is None:
                raise InputError(
                    f"{self.name}.reset requires {parameter.name!r}, but it can only be given {', '.join(offered)}. "
                    "Rename the parameter, or add that column to the dataset."
                )


def _methods(environment: Any) -> dict[str, Any]:
    """Find an environment's methods without running any property."""
    members = inspect.getmembers_static(environment)
    names = [name for name, member in members if callable(member) or isinstance(member, classmethod)]
    return {name: method for name in names if inspect.ismethod(method := getattr(environment, name))}


def _schema(name: str, tool: Callable[..., Any]) -> dict[str, Any]:
    try:
        schema = get_json_schema(tool)
    except Exception as error:
        hidden = " A method that is not meant as a tool needs a leading underscore." if inspect.ismethod(tool) else ""
        raise InputError(
            f"The tool {name} cannot be described to the model: {str(error).splitlines()[0].rstrip('.!')}. Give it "
            f"type hints, and a docstring whose Args: section describes each argument.{hidden}"
        ) from error
    schema["function"]["name"] = name
    return schema
