"""`burnish inspect`: a training command up to the point where it would load the weights."""

import dataclasses
import json
import sys
import textwrap
from collections.abc import Iterable, Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any

from burnish.cli.arguments import CommandArguments
from burnish.cli.commands import METHODS, training_settings
from burnish.cli.help import asks_for_help, inspect_help
from burnish.cli.method import TrainingCommand
from burnish.cli.mixture import DatasetMixtureConfig, eval_rows, split_rows
from burnish.cli.parser import Setting, fill, read_settings, split_known
from burnish.cli.user_code import AgentArguments
from burnish.configs.options import check_values, option
from burnish.configs.types import PositiveFloat
from burnish.configs.unknown import did_you_mean
from burnish.errors import InputError
from burnish.runtime.logs import log, recording
from burnish.runtime.terminal import print_result, say

if TYPE_CHECKING:
    from burnish.data import Examples, Format, Rows

_NUM_SAMPLES = 3
_PLAIN = ("dpo", "grpo", "kto", "reward", "sft")  # one method for each use of a dataset


@dataclass
class InspectArguments:
    method: str | None = option(None, "Any training command. Unset: the one that the columns and the flags suit.")
    rows: list[int] | None = option(None, "Which rows to show, counting from 0. Unset: three, or all with --json.")
    json: bool = option(False, "Print each sequence as a line of JSON, and the report on stderr.")
    gpu_memory: PositiveFloat | None = option(None, "Plan memory for a GPU of this many GiB. Unset: for this machine.")

    def __post_init__(self) -> None:
        check_values(self)


def run(name: str, summary: str, words: list[str]) -> None:
    if asks_for_help(words):
        say(inspect_help(name, summary, InspectArguments))
        return
    taken, settings = split_known([InspectArguments], read_settings(words))
    [own] = fill([InspectArguments], taken)
    if own.method is not None and own.method not in METHODS:
        advice = did_you_mean(own.method, METHODS)
        raise InputError(f"--method takes one of {', '.join(METHODS)}, not {own.method!r}.{advice}")
    with redirect_stdout(sys.stderr):  # whatever a library prints must not spoil the JSON
        lines = _inspect(own, settings)
    for line in lines:
        print_result(line, end="", styled=True)


def _inspect(own: InspectArguments, settings: list[Setting]) -> Iterable[str]:
    """Everything that can fail is done at once. The text is made as it is read."""
    sources = (CommandArguments, DatasetMixtureConfig)
    script, mixture = fill(sources, split_known(sources, settings)[0])
    rows, split_off = split_rows(script, mixture)
    name = own.method or _suited(rows, settings)
    method = METHODS[name]
    # Flags such as --reward_funcs change no token, and reading them would run the user's code.
    read = split_known(method.extras, settings)[1]
    foreign = [] if own.method else _foreign(method, settings)
    read = [setting for setting in read if setting not in foreign]
    _, _, model, config, _ = dataclasses.replace(method, extras=()).configure(read)

    from burnish.cli.samples import show_samples
    from burnish.configs.loading import context_length, load_chat
    from burnish.data import encode_rows
    from burnish.data.encoding.encode import note_overlap

    chat = load_chat(model.model_name_or_path, config)
    context = context_length(model.model_name_or_path, config)
    format = _with_tools(config.make_format(context), method, settings, config)
    examples = encode_rows(rows, chat, format, config.make_encode_settings())
    chosen = _chosen(examples, own.rows, None if own.json else _NUM_SAMPLES)
    if not own.method:
        log.info("The rows are shown as %s takes them. --method chooses another.", name.upper())
    if foreign:
        log.warning("%s has no %s, so that had no effect.", name.upper(), ", ".join(s.where for s in foreign))
    if own.json:
        examples.report.show()
    if (held_out := _held_out(script, mixture, config, split_off)) is not None:
        encoding = dataclasses.replace(config.make_encode_settings(), stream_rows=None, held_out=True)
        note_overlap(evaluated := encode_rows(held_out, chat, format, encoding), held_out, examples)
        evaluated.report.show("eval_dataset")
    plan = ""
    if own.gpu_memory or not own.json:  # tokens alone need none of the code of models, which is slow to import
        from burnish.cli.inspect_memory import memory_plan

        plan = memory_plan(model, config, format, examples, settings, own.gpu_memory)
    if own.json:
        if plan:
            log.info(plan)
        return _json_lines(examples, chosen)
    samples = show_samples(examples, chosen, rows, chat, sides=method.sides, whole=own.rows is not None)
    return chain(samples, [f"\n{textwrap.fill(plan, 78, subsequent_indent='  ')}\n"] * bool(plan))


def _with_tools(format: "Format", method: TrainingCommand, settings: list[Setting], config: Any) -> "Format":
    """The tools' schemas are part of every prompt, so for these two flags the user's code is imported."""
    if AgentArguments not in method.extras or not (given := split_known([AgentArguments], settings)[0]):
        return format
    from burnish.rollouts.environments import Environments

    tools, factory = fill([AgentArguments], given)[0].trainer_arguments().values()
    return format.with_tools(Environments(tools, factory, config.environment_timeout).tool_schemas)


def _suited(rows: "Rows", settings: list[Setting]) -> str:
    """Of the methods that can read the rows, the one that has most of the flags; or else the schema's own."""
    from burnish.chat import unread
    from burnish.data.schema.recognition import by_first_row, natural_use, recognise

    if any(setting.name == "dataset_text_field" and setting.value != "text" for setting in settings):
        return "sft"
    with unread.collecting():  # the report will have the names
        (natural, _), ranked = by_first_row(rows, natural_use), []
    plain = [cls for name in _PLAIN for cls in METHODS[name].classes()]
    # The other methods are imported only for a flag that the plain ones lack.
    for name in METHODS if split_known(plain, settings)[1] else _PLAIN:
        method = METHODS[name]
        use = method.config.format_class.use
        with suppress(InputError), recording(), unread.collecting():  # only the method chosen has anything to say
            if use is not natural:
                recognise(rows, use)
            ranked.append((len(_foreign(method, settings)), use is not natural, name not in _PLAIN, name))
    return min(ranked)[-1]


def _foreign(method: TrainingCommand, settings: list[Setting]) -> list[Setting]:
    """The settings that only other methods have."""
    return training_settings(split_known(method.classes(), settings)[1])


def _held_out(
    script: CommandArguments, mixture: DatasetMixtureConfig, config: Any, split_off: "Rows | None"
) -> "Rows | None":
    """The rows that a run would evaluate on. The training rows can be inspected without them."""
    if not (config.evaluates_in_training or script.eval_dataset_name or mixture.test_split_size):
        return None
    try:
        return eval_rows(script, mixture, split_off)
    except InputError as error:
        log.warning("%s", error)
        return None


def _chosen(examples: "Examples", rows: list[int] | None, limit: int | None) -> Sequence[int]:
    """The indices of the examples to show."""
    if rows is None:
        return range(len(examples))[:limit]
    indices: list[int] = []
    for row in rows:
        if not 0 <= row < examples.report.num_rows:
            raise InputError(f"--rows has {row}, and the rows go from 0 to {examples.report.num_rows - 1}.")
        if not (holding := examples.holding(row)):
            raise InputError(f"--rows has {row}, which was dropped. Without --rows, the report says why.")
        indices += holding
    return indices


def _json_lines(examples: "Examples", chosen: Sequence[int]) -> Iterable[str]:
    numbers = examples.row_numbers
    for index in chosen:
        for sequence in examples[index]:
            tokens, trained = sequence.tokens.tolist(), sequence.trained.astype(int).tolist()
            yield json.dumps({"row": int(numbers[index]), "tokens": tokens, "trained": trained}) + "\n"
