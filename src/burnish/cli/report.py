"""`burnish report` writes the records of runs as one page. It loads neither torch nor transformers."""

import argparse
from pathlib import Path
from typing import NoReturn

from burnish.cli.help import asks_for_help
from burnish.errors import InputError
from burnish.report.page import write_report
from burnish.runtime.records import read_record
from burnish.runtime.terminal import say


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. Write: {self.usage}")


def run(name: str, summary: str, words: list[str]) -> None:
    parser = _Parser(
        usage=f"burnish {name} RUN... [--output FILE]",
        description=summary,
        add_help=False,
    )
    parser.add_argument("runs", nargs="+", metavar="RUN", help="A run's output_dir. Several are shown side by side.")
    meaning = "The page to write. It replaces an earlier report, and no other file. [report.html]"
    parser.add_argument("--output", type=Path, metavar="FILE", help=meaning)
    if asks_for_help(words):
        parser.print_help()
        return
    given = parser.parse_intermixed_args(words)
    records = {record.folder.resolve(): record for record in map(read_record, given.runs)}
    output = given.output or Path("report.html")
    write_report(list(records.values()), output, asked_for=given.output is not None)
    say(f"Wrote {output} ({output.stat().st_size / 1e6:.1f} MB). Open it in a browser.")
