"""Runs episodes of several turns, with tools and environments. Each is a coroutine, and they are decoded together."""

import asyncio
import reprlib
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, Self, get_args

import numpy as np

from burnish.chat import Chat
from burnish.chat.messages import UNNAMED
from burnish.chat.parsing.parser import PARSING, TOOL_PARSING
from burnish.data import PromptRow
from burnish.errors import InputError, PixelsError, SamplerLostError
from burnish.rewards.completions import prefill_of
from burnish.rollouts import background
from burnish.rollouts.contents import Content, as_content, joined
from burnish.rollouts.environments import EnvironmentInstance, EnvironmentPool, Environments
from burnish.rollouts.rewards import read_reward
from burnish.rollouts.rollout import Rollout, RolloutRequest, as_completion, parsed, with_sampler_candidates
from burnish.rollouts.tools import CONVERSIONS, FAILURES, ToolCaller
from burnish.rollouts.user_functions import copied
from burnish.runtime.logs import warn_once
from burnish.runtime.progress import phase
from burnish.sampling.base import Affinity
from burnish.sequence import Completion, Ending, Episode, Prompt, Sequence

Messages = list[dict[str, Any]]
_Runs = dict["_Episode", Callable[[], Awaitable[Rollout]]]  # what starts each episode of a batch
_TURN = {"role": "assistant", "content": "."}


@dataclass(frozen=True, kw_only=True)
class EpisodeLimits:
    """Bounds on one episode, under the names of their options. None means no limit."""

    max_tool_calling_iterations: int | None
    max_turns: int | None  # of the assistant
    max_tool_result_length: int | None  # characters
    tool_timeout: float | None
    environment_timeout: float | None

    @classmethod
    def of(cls, options: Any) -> Self:
        """Read the limits from a config, or from the flags of `burnish eval`."""
        return cls(**{limit.name: getattr(options, limit.name) for limit in fields(cls)})


@dataclass(frozen=True)
class Agent:
    """Produces rollouts in which the model calls tools and talks to an environment."""

    chat: Chat
    environments: Environments
    limits: EpisodeLimits
    random: np.random.Generator  # seeds are drawn before a batch starts, so that no result depends on a tool's speed
    scored: bool = True  # whether the method has a use for get_reward
    in_lockstep: bool = False  # slower with slow tools, but even the last bits of logprobs are repeatable
    reported: set[tuple[str, str]] = field(default_factory=set)

    def start(self, request: RolloutRequest) -> AbstractContextManager[list[Rollout]]:
        shard, n = request.shard, request.n
        group_seeds = self.random.integers(2**31, size=len(shard.batch)).tolist()
        seeds = [self.random.integers(2**62, size=n).tolist() for _ in shard.batch]
        lockstep = _Lockstep(len(shard.rows) * n) if self.in_lockstep else None
        runs: _Runs = {}
        for place, row in enumerate(shard.rows, shard.start):
            pool, affinity = self._pool(row), Affinity()
            for seed in seeds[place]:
                episode = _Episode(self, pool, pool.acquire(), request, seed, affinity, len(runs), lockstep)
                runs[episode] = partial(pool.restarting, partial(episode.run, row, group_seeds[place]))
        return self._run_all(runs, request)

    @contextmanager
    def _run_all(self, runs: _Runs, request: RolloutRequest) -> Iterator[list[Rollout]]:
        main_thread, ended = request.main_thread, list[_Episode]()
        submit = main_thread.submit if main_thread and main_thread.is_main else None

        async def to_its_end(episode: _Episode) -> Rollout:
            rollout = await runs[episode]()
            ended.append(episode)
            return rollout

        async def together() -> list[Rollout]:
            return await asyncio.gather(*map(to_its_end, runs))

        try:
            with (
                phase("sampling", lambda: len(ended) / max(len(runs), 1)),
                nullcontext() if main_thread else request.sampler.episodes(),
            ):
                rollouts = background.run(main_thread.while_open(together()) if main_thread else together(), submit)
            self._check_groups(rollouts, request.n)
            yield rollouts
        finally:  # only now, since reward functions may look at the environments
            for episode in reversed(runs):
                episode.pool.release(episode.instance)

    def _check_groups(self, rollouts: list[Rollout], n: int) -> None:
        prompts = [rollout.sequence.tokens[: -len(rollout.completion_ids)] for rollout in rollouts]
        if not all(np.array_equal(prompt, prompts[index - index % n]) for index, prompt in enumerate(prompts)):
            warn_once(
                "reset gave the members of a group different prompts, so their rewards compare tasks rather than "
                "attempts. Give reset a parameter named seed, which a group shares, and draw the task from that."
            )

    def metrics(self, batch: list[PromptRow], episodes: list[Episode], counts: Counter[str]) -> dict[str, float]:
        endings = Counter(episode.ending for episode in episodes)
        metrics = {f"episodes/ended_by_{ending}": endings[ending] / len(episodes) for ending in get_args(Ending)}
        metrics["episodes/mean_turns"] = counts["turns"] / len(episodes)
        if any(self._pool(row).schemas for row in batch):
            metrics["tools/call_frequency"] = counts["call"] / len(episodes)
            for name in ("failure", *FAILURES, *CONVERSIONS):
                metrics[f"tools/{name}_frequency"] = counts[name] / max(counts["call"], 1)
        return metrics

    def _pool(self, row: PromptRow) -> EnvironmentPool:
        return self.environments.pools[self.environments.tool_schemas.choice(row.columns)]


class _EpisodeHistory:
    """An episode's ids and messages as they grow. Sampled ids are appended as they are, and never re-encoded."""

    def __init__(self, chat: Chat, row: PromptRow, prompt: Prompt, max_tokens: int) -> None:
        self._chat, self._options = chat, row.options
        self.context, self._end = prompt, len(prompt.tokens) + max_tokens
        self.messages: Messages = []  # all that follow the prompt
        # For the template, which is not shown the model's turns. A prefill is part of the first.
        self._template_messages: list[Any] = list(row.prompt[:-1] if prefill_of(row.prompt) else row.prompt)
        self._turns: list[tuple[int, Completion]] = []  # each with its start

    @property
    def room(self) -> int:
        return self._end - len(self.context.tokens)

    @property
    def num_turns(self) -> int:
        return len(self._turns)

    @property
    def version(self) -> int:
        return min(completion.version for _, completion in self._turns)

    def add_turn(self, completion: Completion, message: dict[str, Any]) -> None:
        self._turns.append((len(self.context.tokens), completion))
        self.context = self.context.then(completion.tokens)
        self.messages.append(message)

    def add_answers(self, answers: Messages) -> bool:
        """Append the results of the last turn's calls, or a user's message, unless they leave no room for a reply."""
        calls = self.messages[-1].get("tool_calls", ()) if answers[0]["role"] == "tool" else ()
        named = [call | {"function": {"name": call["function"]["name"], "arguments": {}}} for call in calls]
        shown = [{"role": "assistant", "content": "", "tool_calls": named} if named else _TURN, *answers]
        try:
            bridge = self._bridge(shown)
        except InputError:
            if answers[0]["role"] != "tool":
                raise
            # A model may write what its template refuses: several calls in a turn, or an id or a name of another form.
            contents = [content for answer in answers for content in ("\n", answer["content"])][1:]
            shown = [_TURN, {"role": "tool", "name": UNNAMED, "content": joined(*contents)}]
            bridge = self._bridge(shown)
        if len(bridge.tokens) >= self.room:
            return False
        self.context = self.context.then(bridge)
        self._template_messages += shown
        self.messages += answers
        return True

    def sequence(self) -> Sequence:
        """Return the whole episode as one sequence, whose targets are the model's own turns."""
        trained = np.zeros(len(self.context.tokens), dtype=bool)
        for start, completion in self._turns:
            trained[start : start + len(completion.tokens)] = True
        logprobs = np.concatenate([completion.logprobs for _, completion in self._turns])
        sequence = Sequence.from_mask(self.context.tokens, trained, self.context.media)
        turns = [completion for _, completion in self._turns]
        return with_sampler_candidates(sequence.with_columns(sampler_logprobs=logprobs), turns)

    def _bridge(self, shown: Messages) -> Prompt:
        return self._chat.bridge(
            self._template_messages + shown[:1], shown[1:], sampled=self._turns[-1][1].tokens, **self._options
        )


@dataclass(frozen=True, eq=False)
class _Episode:
    """One conversation: reset the environment, then sample a turn and answer it until the episode ends."""

    agent: Agent
    pool: EnvironmentPool
    instance: EnvironmentInstance
    request: RolloutRequest
    seed: int
    affinity: Affinity
    number: int
    lockstep: "_Lockstep | None"

    async def run(self, row: PromptRow, group_seed: int) -> Rollout:
        chat, limits, reported, request = self.agent.chat, self.agent.limits, self.agent.reported, self.request
        caller = ToolCaller(self.pool, self.instance, limits.tool_timeout, limits.max_tool_result_length, reported)
        try:
            opened, prompt = await self._reset(row, group_seed), row.served
            if opened is not row:
                prompt = request.render(opened) if request.render else chat.prompt(opened.prompt, **opened.options)
            max_tokens = request.sampler.max_new_tokens(len(prompt.tokens), request.params)
            history = _EpisodeHistory(chat, opened, prompt, max_tokens)
            ending = await self._converse(opened, history, caller)
            environment_rewards = await self._reward()
            if self.lockstep:  # only now can the episode no longer begin again
                self.lockstep.leave()
        except SamplerLostError:
            raise
        except InputError as error:
            raise InputError(f"In an episode of {row.label}: {error}") from error.__cause__ or error
        return Rollout(
            sequence=history.sequence(),
            ending=ending,
            completion=history.messages,
            completion_ids=history.context.tokens[len(prompt.tokens) :],
            version=history.version,
            prompt=None if opened is row else opened.prompt,
            fields={"environments": self.instance.environment} if self.pool.has_environment else {},
            environment_rewards=environment_rewards,
            counts=caller.counts + Counter(turns=history.num_turns),
        )

    async def _reset(self, row: PromptRow, seed: int) -> PromptRow:
        """Reset the environment, and return the row with what it said added to the prompt, before any prefill."""
        if not self.pool.has_environment:
            return row
        await self.pool.create_environment(self.instance, self.agent.limits.environment_timeout)
        arguments = self.pool.reset_arguments({"prompt": row.prompt} | row.columns, seed)
        opening = await self._ask_for_content("reset", partial(self.instance.environment.reset, **arguments))
        messages: Any = row.prompt
        if opening:
            at = len(messages) - (2 if len(messages) > 1 and prefill_of(messages) else 1)
            last = messages[at] | {"content": joined(messages[at].get("content") or "", opening)}
            return replace(row, prompt=[*messages[:at], last, *messages[at + 1 :]])
        if not any(message.get("content") for message in messages):
            raise InputError(f"the prompt is empty, and {self.pool.name}.reset added nothing. Return the task from it.")
        return row

    async def _converse(self, row: PromptRow, history: _EpisodeHistory, caller: ToolCaller) -> Ending:
        """Sample turns and answer them, and return why the episode ended."""
        limits, responder, num_rounds = self.agent.limits, self.pool.responder, 0
        while True:
            if self.lockstep:
                await self.lockstep.wait(self.number)
            completion = await self._sample(history)
            turn = self._parse_turn(replace(row, prompt=[*row.prompt, *history.messages]), completion, history.context)
            history.add_turn(completion, turn)
            is_last = history.num_turns == limits.max_turns
            if completion.finish_reason == "length":
                return "length"
            if self.pool.schemas and ("tool_calls" in turn or "invalid_tool_calls" in turn):
                if is_last or num_rounds == limits.max_tool_calling_iterations:
                    return "rounds"
                answers, num_rounds = await caller.answer(turn), num_rounds + 1
            elif responder is None:
                return "answer"
            else:  # also after the last turn, which it may need to see for the reward
                call = partial(getattr(self.instance.environment, responder), copied([*row.prompt, *history.messages]))
                if (content := await self._ask_for_content(responder, call)) is None:
                    return "environment"
                if is_last:
                    return "rounds"
                answers = [{"role": "user", "content": content}]
            try:
                fits = history.add_answers(answers)
            except PixelsError as error:  # the model may have asked for an empty crop
                if answers[0]["role"] != "tool":
                    raise
                fits = history.add_answers(caller.without_images(answers, error))
            if not fits:
                return "no_room"

    async def _sample(self, history: _EpisodeHistory) -> Completion:
        sampler, main_thread = self.request.sampler, self.request.main_thread
        params = replace(self.request.params, max_tokens=history.room, seed=self.seed + history.num_turns)
        sample = partial(main_thread.sample, sampler) if main_thread else sampler.sample
        [completion] = await sample(history.context, params, affinity=self.affinity)
        return completion

    def _parse_turn(self, row: PromptRow, completion: Completion, prompt: Prompt) -> Any:
        chat, schemas = self.agent.chat, list(self.pool.schemas.values())
        if schemas or (self.pool.responder and PARSING not in chat.refusals):
            return parsed(chat, row, completion.tokens, prompt, schemas)
        return as_completion(chat, row, completion.tokens, prompt)[0]

    async def _reward(self) -> dict[str, Any]:
        if not (self.pool.has_reward and self.agent.scored):
            return {}
        reward = await self._call_environment("get_reward", self.instance.environment.get_reward)
        if read_reward(reward) is None:
            raise InputError(
                f"{self.pool.name}.get_reward returned {reprlib.repr(reward)}. Return a finite number, None, or "
                '{"reward": ..., "feedback": "..."}.'
            )
        return {self.pool.name: reward}

    async def _ask_for_content(self, name: str, call: Callable[[], Any]) -> Content | None:
        content = as_content(said := await self._call_environment(name, call))
        if content is None and said is not None:
            raise InputError(
                f"{self.pool.name}.{name} returned {reprlib.repr(said)}. Return text, content parts or None."
            )
        return content

    async def _call_environment(self, name: str, call: Callable[[], Any]) -> Any:
        """Call the environment. A failure is forgiven after a tool's timeout, which may have left a lock held."""
        limits, is_tainted, name = self.agent.limits, self.instance.is_tainted, f"{self.pool.name}.{name}"
        seconds = limits.tool_timeout if is_tainted else limits.environment_timeout
        try:
            return await self.instance.require(name, call, seconds)
        except InputError:
            if not is_tainted:
                raise
            warn_once(f"{name} failed after a tool of the same episode had timed out. It counts as returning None.")
            return None


class _Lockstep:
    """A barrier that makes episodes take each turn together, in a fixed order."""

    def __init__(self, num_episodes: int) -> None:
        self._num_running = num_episodes
        self._waiting: dict[int, asyncio.Future[None]] = {}

    async def wait(self, episode: int) -> None:
        """Wait until every episode that has not ended waits too. They go on in the order of their numbers."""
        loop = asyncio.get_running_loop()
        self._waiting[episode] = turn = loop.create_future()
        loop.call_soon(self._start_round)  # not at once, or the last to come would go first
        await turn

    def leave(self) -> None:
        self._num_running -= 1
        self._start_round()

    def _start_round(self) -> None:
        if len(self._waiting) == self._num_running:
            for episode in sorted(self._waiting):
                if not (turn := self._waiting.pop(episode)).cancelled():
                    turn.set_result(None)


def check_template(chat: Chat, environments: Environments) -> None:
    """Refuse a template that cannot serve these episodes."""
    for pool in environments.pools.values():
        needs = dict.fromkeys(
            ("tools", "bridge to tools", TOOL_PARSING) if pool.schemas else (), "Tools cannot be used"
        )
        needs |= {"bridge to user": f"{pool.name} cannot answer the assistant"} if pool.responder else {}
        for capability, consequence in needs.items():
            if reason := chat.refusals.get(capability):
                raise InputError(f"{consequence} with this chat template. {reason}")
