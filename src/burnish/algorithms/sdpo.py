"""SDPO (arXiv:2601.20802): match what the model itself says once it has been shown a success, or feedback."""

import re
from dataclasses import dataclass, replace
from functools import cache, partial
from statistics import fmean

from burnish.algorithms.credit import defined, function_metrics, scores_of, weighted_rewards
from burnish.algorithms.self_distillation import SelfDistillation
from burnish.algorithms.weighting import BatchPart, weigh
from burnish.chat import Chat
from burnish.data import PromptRow
from burnish.data.formats.prompts import encode_reworded, privileged_context
from burnish.objectives.advantages import Scale, deviation, flat_groups, group_advantages
from burnish.objectives.reductions import Reduction
from burnish.runtime.logs import warn_once
from burnish.sequence import Episode, IntArray, Prompt, Sequence

# The opener is missing where the prompt wrote it.
_THINKING = re.compile(r"(?:^|<think>)(?:(?!<think>).)*?</think>", re.DOTALL)


@dataclass(frozen=True)
class Hint:
    """What the teacher is shown for one attempt. It is false if there is nothing."""

    solution: str | None
    feedback: str | None
    had_feedback: bool  # whether or not it is used

    def __bool__(self) -> bool:
        return self.solution is not None or self.feedback is not None


@dataclass(frozen=True, kw_only=True)
class Reprompter:
    """Builds the teacher's prompt from a successful attempt of the same group, or from feedback."""

    chat: Chat
    template: str
    solution_template: str
    feedback_template: str
    use_solutions: bool
    use_own_solution: bool
    remove_thinking: bool
    use_feedback: bool
    feedback_beside_solution: bool

    def hints(self, row: PromptRow, group: list[Episode], succeeded: list[bool]) -> list[Hint]:
        """Return a hint for each attempt of the group."""
        successes = [index for index, success in enumerate(succeeded) if success and self.use_solutions]
        tasks, text = list(map(_task, group)), cache(self._solution)
        hints = []
        for index, episode in enumerate(group):
            others = (i for i in successes if tasks[i] == tasks[index] and (self.use_own_solution or i != index))
            solution = next((text(group[i]) for i in others), None)
            feedback = feedback_on(row, episode)
            used = self.use_feedback and (solution is None or self.feedback_beside_solution)
            hints.append(Hint(solution, feedback if used else None, had_feedback=feedback is not None))
        return hints

    def prompt(self, row: PromptRow, hint: Hint) -> Prompt:
        fields = {"solution": "", "feedback": ""}
        if hint.solution is not None:
            fields["solution"] = self.solution_template.format(successful_previous_attempt=hint.solution)
        if hint.feedback is not None:
            fields["feedback"] = self.feedback_template.format(feedback_raw=hint.feedback)
        return encode_reworded(self.chat, row.prompt, row.options, self.template, fields)

    def _solution(self, episode: Episode) -> str:
        text = self.chat.decode(continuation(episode))
        return _THINKING.sub("", text).strip() if self.remove_thinking else text


@dataclass(kw_only=True)
class SDPO(SelfDistillation):
    reprompter: Reprompter
    success_threshold: float
    max_reprompt_length: int
    policy_reduction: Reduction
    scale_rewards: Scale
    mask_truncated_completions: bool
    patience: int  # generation batches in a row with nothing to distil, before a warning. 0: never.
    name, headline = "sdpo", "self_distillation/reward_mean"

    def __post_init__(self) -> None:
        super().__post_init__()
        assert self.setup.collect.rewards is not None
        self._functions = self.setup.collect.rewards
        self._num_batches = self._num_without_hints = 0

    def make_batch(self, rows: list[int], episodes: list[list[Episode]]) -> list[Sequence]:
        prompts = [self.setup.prompts[row] for row in rows]  # afresh, since a reward function may have edited its own
        rewards = weighted_rewards(episodes, self._functions.weights)
        succeeded = rewards >= self.success_threshold
        hints = list(map(self.reprompter.hints, prompts, episodes, succeeded.tolist()))
        batch = [sequence for group in map(self._group, prompts, episodes, hints) for sequence in group]
        metrics = _hint_metrics(hints, batch)
        metrics["success_group_fraction"] = float(succeeded.any(-1).double().mean())
        self.record(self.measure_rewards(episodes) | _prefixed(metrics))
        if self.reprompter.use_feedback and not (self._num_batches or metrics["feedback_available_fraction"]):
            warn_once(
                "include_environment_feedback is set, but no sample of the first batch had any. Add the column "
                '\'privileged_context\', or have a reward return {"reward": ..., "feedback": "..."}.'
            )
        self._count_batch(any(sequence.columns["distillation_mask"] for sequence in batch))
        advantages = group_advantages(rewards, self.scale_rewards).flatten().tolist()
        return self.with_old_logprobs([s.with_columns(advantages=a) for s, a in zip(batch, advantages, strict=True)])

    def weighed(self, parts: list[BatchPart]) -> list[BatchPart]:
        max_length = self.setup.collect.params.max_tokens or 1
        return weigh(super().weighed(parts), self.policy_reduction, max_length=max_length)

    def measure_rewards(self, groups: list[list[Episode]]) -> dict[str, float]:
        scores, names = scores_of(groups), self._functions.names
        rewards = weighted_rewards(groups, self._functions.weights)
        metrics = {
            "reward_mean": rewards.nanmean(),
            "reward_std": deviation(rewards.flatten()),
            "reward_min": rewards.nanquantile(0),
            "reward_max": rewards.nanquantile(1),
            "group_reward_std_mean": deviation(rewards).mean(),
            "flat_group_fraction": flat_groups(rewards).double().mean(),
        }
        metrics |= {f"rewards/{name}": mean for name, mean in zip(names, scores.nanmean((0, 1)), strict=True)}
        return _prefixed(defined(metrics)) | function_metrics(scores, names)

    def finish(self) -> None:
        if 0 < self._num_batches == self._num_without_hints:
            self._warn()

    def _group(self, row: PromptRow, group: list[Episode], hints: list[Hint]) -> list[Sequence]:
        positions = self.setup.learner.policy.max_positions
        reprompt, sequences = cache(partial(self.reprompter.prompt, row)), []
        for episode, hint in zip(group, hints, strict=True):
            teacher_prompt = None
            if hint and episode.prompt is not None:  # an environment has added to it
                teacher_prompt = self.reprompter.prompt(replace(row, prompt=episode.prompt), hint)
            elif hint:
                teacher_prompt = reprompt(hint)
            room = positions - len(continuation(episode)) if positions else self.max_reprompt_length
            if teacher_prompt is not None and len(teacher_prompt.tokens) > min(room, self.max_reprompt_length):
                teacher_prompt = None
                warn_once(
                    "Some of the teacher's prompts exceed max_reprompt_len or the model's positions. Cutting would "
                    "lose the question, so those samples are not distilled: see self_distillation/overlong_fraction."
                )
            kept = not (self.mask_truncated_completions and episode.finish_reason == "length")
            sequence = self.with_teacher(episode.sequence, teacher_prompt)
            sequences.append(sequence.with_columns(mask=kept, distillation_mask=kept and teacher_prompt is not None))
        return sequences

    def _count_batch(self, has_hints: bool) -> None:
        self._num_batches += 1
        self._num_without_hints = 0 if has_hints else self._num_without_hints + 1
        if self._num_without_hints == self.patience:
            self._warn()

    def _warn(self) -> None:
        if self.patience and self.loss.fraction:
            warn_once(
                "Nothing is being distilled: no recent sample had a solution or feedback to show the teacher. Lower "
                "success_reward_threshold, raise num_generations, or set include_environment_feedback."
            )


def feedback_on(row: PromptRow, episode: Episode) -> str | None:
    """Join the row's `privileged_context` with what the rewards and the environment said of this attempt."""
    return "\n".join(filter(None, (privileged_context(row.columns), episode.feedback))) or None


def continuation(episode: Episode) -> IntArray:
    """Return all ids that follow the prompt: the model's turns, and what it was told between them."""
    return episode.sequence.tokens[episode.sequence.at[0] + 1 :]


def _task(episode: Episode) -> tuple[bytes | str, ...]:
    """Return a key that is equal for equal prompts. An environment may give the members of a group different ones."""
    prompt = episode.sequence.prompt
    return prompt.tokens.tobytes(), *(media.key for media in prompt.media)


def _prefixed(metrics: dict[str, float]) -> dict[str, float]:
    return {f"self_distillation/{name}": value for name, value in metrics.items()}


def _hint_metrics(groups: list[list[Hint]], batch: list[Sequence]) -> dict[str, float]:
    hints = [hint for group in groups for hint in group]
    reprompted = fmean(sequence.teacher.view is not None for sequence in batch)
    return {
        "success_sample_fraction": fmean(hint.solution is not None for hint in hints),
        "feedback_available_fraction": fmean(hint.had_feedback for hint in hints),
        "feedback_used_fraction": fmean(hint.feedback is not None for hint in hints),
        "reprompt_sample_fraction": reprompted,
        "overlong_fraction": fmean(map(bool, hints)) - reprompted,
    }
