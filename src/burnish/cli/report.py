"""`burnish report`: the records of runs, as one page. It loads neither torch nor transformers."""

import argparse
from pathlib import Path
from typing import NoReturn

from burnish.cli.help import asks_for_help
from burnish.errors import InputError
from burnish.records import read_record
from burnish.report import write_report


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
    meaning = "The page to write. It replaces an earlier report, and no other file. [%(default)s]"
    parser.add_argument("--output", type=Path, default="report.html", metavar="FILE", help=meaning)
    if asks_for_help(words):
        parser.print_help()
        return
    given = parser.parse_intermixed_args(words)
    records = {record.folder.resolve(): record for record in map(read_record, given.runs)}
    write_report(list(records.values()), given.output)
    print(f"Wrote {given.output} ({given.output.stat().st_size / 1e6:.1f} MB). Open it in a browser.")
