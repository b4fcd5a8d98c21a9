"""What SDPO's teacher is told about an attempt: a solution from its group, and feedback."""

import re
from dataclasses import dataclass
from functools import cache

from burnish.chat import Chat
from burnish.data import PromptRow
from burnish.data.prompts import privileged_context, reworded
from burnish.sequence import Episode, IntArray, Prompt

# The opener is missing where the prompt wrote it.
_THINKING = re.compile(r"(?:^|<think>)(?:(?!<think>).)*?</think>", re.DOTALL)


@dataclass(frozen=True)
class Hint:
    solution: str | None
    feedback: str | None
    had_feedback: bool  # whether or not it is used

    def __bool__(self) -> bool:
        return self.solution is not None or self.feedback is not None


@dataclass(frozen=True, kw_only=True)
class Reprompter:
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
        """One for each attempt of the group."""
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
        return reworded(self.chat, row.prompt, row.options, self.template, fields)

    def _solution(self, episode: Episode) -> str:
        text = self.chat.decode(continuation(episode))
        return _THINKING.sub("", text).strip() if self.remove_thinking else text


def feedback_on(row: PromptRow, episode: Episode) -> str | None:
    """The row's `privileged_context`, then what the rewards and the environment said of this attempt."""
    return "\n".join(filter(None, (privileged_context(row.columns), episode.feedback))) or None


def continuation(episode: Episode) -> IntArray:
    """All that follows the prompt: the model's turns, and what it was told between them."""
    return episode.sequence.tokens[episode.sequence.at[0] + 1 :]


def _task(episode: Episode) -> tuple[bytes | str, ...]:
    """Equal for equal prompts. An environment may give the members of a group different ones."""
    prompt = episode.sequence.prompt
    return prompt.tokens.tobytes(), *(media.key for media in prompt.media)
