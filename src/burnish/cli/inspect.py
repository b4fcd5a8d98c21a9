"""`burnish inspect`: a training command up to the point where it would load the weights."""

import dataclasses
import json
import os
import pkgutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from burnish.cli.arguments import ScriptArguments, option
from burnish.cli.help import inspect_help
from burnish.cli.method import Method, read_settings
from burnish.cli.parser import Setting, fill
from burnish.cli.values import did_you_mean
from burnish.errors import InputError
from burnish.notices import log

if TYPE_CHECKING:
    from burnish.data import Examples, Rows

_NUM_SAMPLES = 3


@dataclass
class InspectArguments:
    method: str | None = option(None, "sft, dpo, kto or grpo. Unset: the one that the columns and the flags suit.")
    rows: list[int] | None = option(None, "Which rows to show, counting from 0. Unset: three, or all with --json.")
    json: bool = option(False, "Print each sequence as a line of JSON, and the report on stderr.")


@dataclass(frozen=True)
class Inspect:
    methods: Mapping[str, Method]
    summary: str = "Show which tokens a method would train on, without loading the weights."

    def run(self, name: str, words: list[str]) -> None:
        if "--help" in words or "-h" in words:
            print(inspect_help(name, self.summary, InspectArguments))
            return
        settings = read_settings(words)
        [own] = fill([InspectArguments], _among(settings, _names([InspectArguments])))
        if own.method is not None and own.method not in self.methods:
            advice = did_you_mean(own.method, self.methods)
            raise InputError(f"--method takes one of {', '.join(self.methods)}, not {own.method!r}.{advice}")
        try:
            with redirect_stdout(sys.stderr):  # whatever a library prints must not spoil the JSON
                lines = self._inspect(own, settings)
            sys.stdout.writelines(lines)
            sys.stdout.flush()
        except BrokenPipeError:  # the reader has seen enough, and the flush at exit must not fail again
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

    def _inspect(self, own: InspectArguments, settings: list[Setting]) -> Iterable[str]:
        """Everything that can fail is done at once. The text is made as it is read."""
        [script] = fill([ScriptArguments], _among(settings, _names([ScriptArguments])))
        rows = script.train_rows()
        name = own.method or self._suited(rows, settings)
        method = self.methods[name]
        # Flags such as --reward_funcs change no token, and reading them would run the user's code.
        unread = _names([InspectArguments, *method.extras])
        foreign = [] if own.method else self._foreign(method, settings)
        read = [setting for setting in settings if setting not in _among(settings, unread) + foreign]
        _, model, config, _ = dataclasses.replace(method, extras=()).configure(read)

        from burnish.cli.samples import show_samples
        from burnish.data import encode_rows
        from burnish.trainers.chat_loading import load_chat

        chat = load_chat(model.model_name_or_path, config)
        examples = encode_rows(rows, chat, config._format(), config._effort())
        chosen = _chosen(examples, own.rows, None if own.json else _NUM_SAMPLES)
        if not own.method:
            log.info("The rows are shown as %s takes them. --method chooses another.", name.upper())
        if foreign:
            log.warning("%s has no %s, so that had no effect.", name.upper(), ", ".join(s.where for s in foreign))
        if own.json:
            examples.report.show()
            return _json_lines(examples, chosen)
        return show_samples(examples, chosen, rows, chat, sides=method.sides, whole=own.rows is not None)

    def _suited(self, rows: "Rows", settings: list[Setting]) -> str:
        """Of the methods that can read the rows, the one that has most of the flags; or else the layout's own."""
        from burnish.data.layouts import natural_use, recognise
        from burnish.data.recording import recording

        if any(setting.name == "dataset_text_field" and setting.value != "text" for setting in settings):
            return "sft"
        natural, ranked = natural_use(rows), []
        for name, method in self.methods.items():
            use = pkgutil.resolve_name(method.config)._format_class.use
            with suppress(InputError), recording():  # only the method chosen has anything to say
                if use is not natural:
                    recognise(rows, use)
                ranked.append((len(self._foreign(method, settings)), use is not natural, name))
        return min(ranked)[-1]

    def _foreign(self, method: Method, settings: list[Setting]) -> list[Setting]:
        """The settings that only other methods have."""
        others = {name for other in self.methods.values() for name in _names(other.classes())}
        return _among(settings, others - _names(method.classes()))


def _names(classes: Iterable[type]) -> set[str]:
    return {field.name for cls in classes for field in dataclasses.fields(cls)}


def _among(settings: list[Setting], names: set[str]) -> list[Setting]:
    return [setting for setting in settings if {setting.name, setting.name.removeprefix("no_")} & names]


def _chosen(examples: "Examples", rows: list[int] | None, limit: int | None) -> Sequence[int]:
    """The indices of the examples to show."""
    if rows is None:
        return range(len(examples))[:limit]
    numbers = examples.row_numbers
    indices = numbers.searchsorted(rows).tolist()
    for row, index in zip(rows, indices, strict=True):
        if not 0 <= row < examples.report.num_rows:
            raise InputError(f"--rows has {row}, and the rows go from 0 to {examples.report.num_rows - 1}.")
        if index == len(numbers) or numbers[index] != row:
            raise InputError(f"--rows has {row}, which was dropped. Without --rows, the report says why.")
    return indices


def _json_lines(examples: "Examples", chosen: Sequence[int]) -> Iterable[str]:
    numbers = examples.row_numbers
    for index in chosen:
        for sequence in examples[index]:
            tokens, trained = sequence.tokens.tolist(), sequence.trained.astype(int).tolist()
            yield json.dumps({"row": int(numbers[index]), "tokens": tokens, "trained": trained}) + "\n"
