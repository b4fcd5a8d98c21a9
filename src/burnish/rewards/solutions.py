"""Turns a row's solution and a reply's answer into what math-verify compares.

math-verify searches text for an answer, and in LaTeX without dollar signs it finds only the numbers. That
suits a worked solution, but reads `2\\sqrt{3}` as 2. So a solution that is a bare final answer is parsed whole.
"""

import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse

_MISSING = ("", "nan", "n/a")
_SCIENTIFIC = re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d{1,3}")
# One number, which math-verify finds whole: 1 000, €5, 12.5%, 9.8 m/s^2. Most single letters are variables, not units.
_UNIT = r"[ghms]| ?%| ?°[CF]| (?!(pi|[a-fi-knp-rt-z])\b)[a-zA-Z]+(/[a-zA-Z]+)?(\^[23]|[²³])?"
_QUANTITY = re.compile(rf"[-$€£¥₹]*(\d{{1,3}}([ ,]\d{{3}})+|\d+)(\.\d+)?({_UNIT})?")
# Text that marks its own answer, or a sum that is worked out.
_MARKED = re.compile(r"(?<!\\)(\$|\\[(\[])|\\boxed|####|<<|\A[\d\s.,+*/()-]+=[\d\s.,+*/()=-]+\Z")
_COMMAND = re.compile(
    r"\\(text[a-z]*|math[a-z]+|mbox|operatorname|begin|end)\s*\{[^{}]*\}(\{[clr|]+\})?|\\[a-zA-Z]+(\{[A-Z]+\})?"
    r"|(?<![a-zA-Z])(sqrt|(arc)?(sin|cos|tan)h?|log|ln|pi|mod|and|or|infinity)(?![a-zA-Z])"
)
# A run of up to three letters may be a product of variables, unless another word or a number follows it.
_PROSE = re.compile(r"[^\W\d_]{4}|[^\W\d_]{2}\s+\w|\A[A-Za-z]+:\s|[\u3400-\u9fff]{2}")
_UNIT_AFTER_LATEX = re.compile(r"(?<=[\d}@])(\s+[a-z]{2,}){1,2}\Z")
# Endings that math-verify would drop as units, so that 4ab and 2+3t would equal 4 and 2+3.
_ENDS_IN_VARIABLE = re.compile(r"(?<![a-zA-Z\\])(?<!\d )([a-z]|ab|bc|by|rs|st)\Z|\\mathbf|\\mathrm\{[ie]\}")
# Spellings that math-verify misreads: it takes 1\,000 for 1 times 0. Its own repair of missing braces
# is not used, since that turns \frac{1}{2} 40 into 0.
_RESPELLINGS = {
    r"(?<=\d)\\[,; ](?=\d{3}(?!\d))": "",
    r"(?<=\w)\*\*(?=\d)": "^",
    r"(\\[dt]?frac|\\sqrt) ?(\d)": r"\1{\2}",
    r"(\\[dt]?frac ?\{[^{}]*\}) ?(\d)": r"\1{\2}",
    r"(?:\\?sqrt|√)\(([^()]*)\)": r"\\sqrt{\1}",
    r"√(\d+|[a-z])": r"\\sqrt{\1}",
    "°": r"^\\circ ",
    "²": "^2",
    "³": "^3",
}


@dataclass(frozen=True)
class Solution:
    readings: list[Any]  # an answer is right if it equals any. Empty if the solution cannot be parsed
    drops_units: bool = True


def parse_solution(solution: Any, timeout: int | None) -> Solution:
    text = "" if solution is None else str(solution).strip()
    if text.lower() in _MISSING:
        return Solution([])
    bare = text.removesuffix(".") if not text.endswith(r"\right.") else text
    if _SCIENTIFIC.fullmatch(bare):
        return Solution([*parse(format(Decimal(bare), "f"), parsing_timeout=timeout), bare])
    if _QUANTITY.fullmatch(bare):
        return Solution(list(dict.fromkeys([*parse(text, parsing_timeout=timeout), _respelt(text)])))
    if not _is_bare(bare):
        return Solution(parse(str(solution), parsing_timeout=timeout))
    drops_units = not _ENDS_IN_VARIABLE.search(bare)
    return Solution(parse_answer(rf"\boxed{{{bare}}}", drops_units, timeout), drops_units)


def parse_answer(text: str, drops_units: bool, timeout: int | None) -> list[Any]:
    """Parse the answer in `text`. It has to be boxed, or announced and set as LaTeX: a bare number is not one."""
    config = LatexExtractionConfig(
        try_extract_without_anchor=False,
        boxed_match_priority=0,
        normalization_config=LatexNormalizationConfig(units=drops_units),
    )
    return parse(_respelt(text), [config], extraction_mode="first_match", parsing_timeout=timeout)


def _is_bare(text: str) -> bool:
    rest = _COMMAND.sub("@", text)
    if rest != text:
        rest = _UNIT_AFTER_LATEX.sub("", rest)
    return not (_MARKED.search(text) or _PROSE.search(rest))


def _respelt(text: str) -> str:
    for pattern, replacement in _RESPELLINGS.items():
        text = re.sub(pattern, replacement, text)
    return text
