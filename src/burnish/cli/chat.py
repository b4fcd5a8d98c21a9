"""`burnish chat` answers each line of stdin. Only replies go to stdout, so that it also works in a pipe."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from burnish.cli.frozen import FrozenModel, Sampling, fill_from_run
from burnish.cli.help import asks_for_help, command_help
from burnish.cli.parser import read_settings
from burnish.configs.options import option
from burnish.errors import InputError
from burnish.runtime.logs import log
from burnish.runtime.terminal import print_result, say

if TYPE_CHECKING:
    from burnish.chat import Chat
    from burnish.sampling import Sampler, SamplingParams

_GUIDE = "/reset starts again, and /exit or Ctrl-D leaves. End a line with \\ to go on writing."
_CHUNK_TOKENS = 8  # tokens sampled between two writes


@dataclass
class ChatArguments:
    system_prompt: str | None = option(None, "The system message. Unset: the template's own, if it has one.")


@dataclass
class Conversation:
    chat: "Chat"
    sampler: "Sampler"
    params: "SamplingParams"
    opening: list[dict[str, Any]]
    chunk: int | None  # None samples a reply whole
    turns: list[dict[str, Any]] = field(default_factory=list)

    def reply(self, text: str) -> Iterator[str]:
        """Yield the reply in chunks as it is sampled. An exchange that fails or is interrupted is forgotten."""
        chat, turns = self.chat, [*self.turns, {"role": "user", "content": text}]
        prompt = chat.prompt([*self.opening, *turns] if chat.has_template else text)
        limit = self.sampler.max_new_tokens(len(prompt.tokens), self.params)
        tokens, shown, has_stopped = list[int](), 0, False
        with self.sampler.episodes():
            while not has_stopped and (room := limit - len(tokens)):
                params = replace(self.params, max_tokens=min(room, self.chunk or room))
                [[completion]] = self.sampler.generate([prompt.then(tokens)], params)
                tokens += completion.tokens.tolist()
                end = params.stop_length(tokens)  # a stop string may have begun in an earlier chunk
                tokens, has_stopped = tokens[:end], end is not None
                so_far = chat.decode(tokens).rstrip("\ufffd")  # a character can span several tokens
                yield so_far[shown:]
                shown = max(shown, len(so_far))
        yield chat.decode(tokens)[shown:] + "\n"
        if not has_stopped:
            log.warning("The reply was cut off at %d tokens. --max_completion_length sets the limit.", limit)
        if chat.has_template:
            self.turns = [*turns, self._message(tokens, prompt)]

    def _message(self, tokens: list[int], prompt: Any) -> dict[str, Any]:
        """Make a message of the reply, with its reasoning apart, so that the template decides what to keep of it."""
        from burnish.chat.parsing.parser import PARSING

        said = {} if PARSING in self.chat.refusals else self.chat.parse(tokens, prompt=prompt)
        if "reasoning_content" in said:
            return {"role": "assistant", "content": said["content"], "reasoning_content": said["reasoning_content"]}
        return {"role": "assistant", "content": self.chat.decode(tokens)}


def run(name: str, summary: str, words: list[str]) -> None:
    sections = {"Chat": ChatArguments, "Sampling": Sampling, "Model": FrozenModel}
    if asks_for_help(words):
        say(command_help(name, f"{summary} Each line of stdin is a message. {_GUIDE}", sections))
        return
    own, sampling, model = fill_from_run(name, list(sections.values()), read_settings(words))

    from burnish.sampling import Sampler

    chat = model.load_chat()
    params = sampling.params(chat)
    if not chat.has_template:
        if own.system_prompt is not None:
            raise InputError("--system_prompt needs a chat template, and the model has none. Set --chat_template_path.")
        log.info("The model has no chat template, so it continues each line as plain text.")
    opening = [] if own.system_prompt is None else [{"role": "system", "content": own.system_prompt}]
    policy = model.load_policy()
    chunk = _CHUNK_TOKENS if policy.layout == "tree" else None  # only the engine goes on from its cache
    _converse(Conversation(chat, Sampler(policy, seed=sampling.seed), params, opening, chunk))


def _converse(conversation: Conversation) -> None:
    is_live = sys.stdin.isatty()
    if is_live:
        with suppress(ImportError):
            import readline  # noqa: F401  (importing it gives `input` editing and history)
        log.info(_GUIDE)
    for text in _messages(is_live):
        if text.strip() == "/exit":
            return
        if text.strip() == "/reset":
            conversation.turns = []
            log.info("The conversation starts again.")
        elif text.strip():
            try:
                for chunk in conversation.reply(text):
                    print_result(chunk, end="")
            except (InputError, KeyboardInterrupt) as error:
                if not is_live:
                    raise
                say()
                log.warning("%s That message is forgotten.", str(error) or "Interrupted.")


def _messages(is_live: bool) -> Iterator[str]:
    lines: list[str] = []
    with suppress(EOFError):
        while True:
            line = input(("... " if lines else ">>> ") if is_live and sys.stdout.isatty() else "").removesuffix("\r")
            lines.append(line.removesuffix("\\"))
            if not line.endswith("\\"):
                yield "\n".join(lines)
                lines = []
    if lines:
        yield "\n".join(lines)
