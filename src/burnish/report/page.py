"""Puts the template, its styles, its scripts and the runs' data into one file.

The data travels as gzipped JSON in base64, so no text of a user's is ever read by the HTML parser.
"""

import base64
import gzip
import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from burnish.errors import InputError
from burnish.report.comparison import compare
from burnish.report.contents import describe, sampled_steps
from burnish.runtime.files import replacing
from burnish.runtime.records import Record
from burnish.runtime.redaction import without_secrets

_SIGNATURE = b'<meta name="generator" content="burnish report">'
_STYLES = ("uplot/uPlot.min.css", "assets/theme.css", "assets/sections.css")
# One scope, in this order: each script uses only names from those before it.
_OWN_SCRIPTS = ("dom", "numbers", "chart", "setup", "time", "warnings", "summary", "curves", "samples", "main")
_SCRIPTS = ("uplot/uPlot.iife.min.js", *(f"assets/{name}.js" for name in _OWN_SCRIPTS))


def write_report(records: Sequence[Record], output: Path, *, asked_for: bool = True) -> None:
    """Write the page whole or not at all. It may replace an earlier report, or an empty file that was `asked_for`."""
    try:
        if output.exists() and not _is_replaceable(output, asked_for):
            raise InputError(f"{output} exists and is not an earlier report. Give --output another file name.")
        target = output.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target) as partial:
            partial.write_bytes(_render(records).encode())
    except OSError as error:
        raise InputError(f"Cannot write {output}: {error.strerror}. Give --output another place.") from error


def _is_replaceable(path: Path, asked_for: bool) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(256)
    return _SIGNATURE in head or (asked_for and not head)


def _render(records: Sequence[Record]) -> str:
    style = "\n".join(map(_asset, _STYLES))
    script = "\n".join([f"/* uPlot\n\n{_asset('uplot/LICENSE')}*/", *map(_asset, _SCRIPTS)])
    # Samples are most of the bytes, so each run's are unpacked apart, once the curves are on the screen.
    options = compare(records)
    blocks = [_block("runs", describe(records, options)), _block("compared", [asdict(row) for row in options])]
    blocks += [_block(f"samples-{index}", sampled_steps(record)) for index, record in enumerate(records)]
    return Template(_asset("assets/page.html")).substitute(
        style=style, style_hash=_hash(style), script=script, script_hash=_hash(script), data="\n".join(blocks)
    )


def _asset(name: str) -> str:
    return files("burnish.report").joinpath(name).read_text(encoding="utf-8")


def _hash(source: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()


def _block(name: str, value: Any) -> str:
    packed = gzip.compress(
        json.dumps(without_secrets(value), separators=(",", ":"), allow_nan=False).encode(), 6, mtime=0
    )
    return f'<script type="application/gzip" id="{name}">{base64.b64encode(packed).decode()}</script>'
