"""Writes docs/reference/options.md from the options' declarations. Run it after changing an option."""

import dataclasses
import inspect
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import burnish
from burnish.configs import training_arguments
from burnish.configs.base import BaseConfig
from burnish.configs.options import declarations, default_of
from burnish.configs.rules import SWITCH, NoEffect, Refused, Rule, Values

PAGE = Path(__file__).parents[1] / "docs/reference/options.md"

INTRODUCTION = """\
<!-- tools/option_reference.py writes this page from src/burnish/configs. Edit those and run it again. -->

# Options

Every option is a field of a config, a flag of the config's command, and a key of a YAML file. To find an option, start
at your method's config. It lists its own options and links to the groups that it shares with other methods. Where a
config repeats an option of a group, the config's row holds.

An option is honoured, has no effect, or is refused. A value outside "Values" raises an `InputError` when the config is
built, and so does setting a refused option. An option under "Needs" is read only when that condition holds. Setting it
otherwise is an error, or a warning where the table says so. An option whose default is `True` or `False` is a switch.
Fields that your own subclass adds are left to you.

- [Configs](#configs)
- [Groups of options](#groups-of-options)
- [Options from TrainingArguments](#options-from-trainingarguments)"""

INHERITED = """\
## Options from TrainingArguments

Every config inherits these from transformers' `TrainingArguments`, whose documentation gives their meanings and
defaults. An option that a newer transformers adds is refused if you change it from its default."""


def page() -> str:
    exported = (getattr(burnish, name) for name in burnish.__all__ if name.endswith("Config"))
    configs = [cls for cls in exported if issubclass(cls, BaseConfig)]
    bases = dict.fromkeys(base for config in configs for base in reversed(config.__mro__) if base not in configs)
    groups = [base for base in bases if base.__module__.startswith("burnish.") and inspect.get_annotations(base)]
    sections = [
        INTRODUCTION,
        "## Configs",
        *map(section, configs),
        "## Groups of options",
        *map(section, groups),
        INHERITED,
        inherited_options("Refused", "What to do", Refused),
        inherited_options("Without effect", "Warning", NoEffect),
        inherited_options("Honoured", "Values", Values),
    ]
    return "\n\n".join(sections) + "\n"


def parts(cls: type) -> list[type]:
    """Lists the bases of a class in the order of their fields. One that only joins others gives way to those."""
    ours = [base for base in reversed(cls.__bases__) if base.__module__.startswith("burnish.")]
    return [part for base in ours for part in ([base] if inspect.get_annotations(base) else parts(base))]


def section(cls: type) -> str:
    summary = inspect.cleandoc(cls.__doc__ or "").partition("\n\n")[0]
    if bases := parts(cls):
        links = ", ".join(f"[{base.__name__}](#{base.__name__.lower()})" for base in bases)
        summary += f"\n\nIt also has the options of {links}."
    fields = {field.name: field for field in dataclasses.fields(cls)}
    rows = [row(cls, fields[name]) for name in inspect.get_annotations(cls) if name in fields]
    return f"### {cls.__name__}\n\n{summary}\n\n{table(['Option', 'Default', 'Meaning', 'Values', 'Needs'], rows)}"


def row(cls: type, field: dataclasses.Field) -> list[str]:
    declared, meaning = declarations(cls)[field.name], field.metadata["help"]
    match declared.rule:
        case Refused(remedy, unless):
            values = f"{'Some values are refused' if unless else 'Refused'}. {remedy}"
        case NoEffect(notice) if not meaning.startswith("No effect"):
            values = f"No effect. {notice}".strip()
        case rule:
            values = rule.words if isinstance(rule, Values) and rule is not SWITCH else ""
    needs = "; ".join(f"{needs.words}{' (warns)' if needs.only_warns else ''}" for needs in declared.needs)
    return [f"`{field.name}`", f"`{default_of(field)!r}`", meaning, values, needs]


def inherited_options(title: str, heading: str, kind: type[Rule]) -> str:
    names = defaultdict(list)
    for name, rule in training_arguments.RULES.items():
        match rule:
            case Refused(words) | NoEffect(words) | Values(words=words) if isinstance(rule, kind):
                in_part = isinstance(rule, Refused) and rule.unless
                names[words].append(f"`{name}`{' (some values)' if in_part else ''}")
    rows = [[", ".join(listed), words] for words, listed in names.items()]
    return f"### {title}\n\n{table(['Options', heading], rows)}"


def table(headings: list[str], rows: Iterable[list[str]]) -> str:
    def line(cells: list[str]) -> str:
        return "| " + " | ".join(cell if cell.startswith("`") else escaped(cell) for cell in cells) + " |"

    return "\n".join(map(line, [headings, ["---"] * len(headings), *rows]))


def escaped(text: str) -> str:
    return re.sub(r"[|<*]", r"\\\g<0>", text)


if __name__ == "__main__":
    PAGE.write_text(page())
