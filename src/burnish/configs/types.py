"""The types that many options share, each with the values that it takes."""

from collections.abc import Mapping
from typing import Annotated, Any

from burnish.configs.rules import FINITE, NON_NEGATIVE, POSITIVE, Values, at_least, lengths, list_of, number, one_of

_MAPPING = Values(lambda value: isinstance(value, Mapping), "a dict, or a JSON object on the command line")

FiniteFloat = Annotated[float, FINITE]
PositiveFloat = Annotated[float, POSITIVE]
NonNegativeFloat = Annotated[float, NON_NEGATIVE]
UnitFloat = Annotated[float, number(lambda value: 0 <= value <= 1, "from 0 to 1")]
PositiveInt = Annotated[int, at_least(1)]
NonNegativeInt = Annotated[int, at_least(0)]
Weights = Annotated[list[float] | None, list_of(FINITE)]
Kwargs = Annotated[dict[str, Any] | str | None, _MAPPING]
MaxLength = Annotated[int | str | None, lengths(2)]
TruncationMode = Annotated[str, one_of("keep_start", "keep_end")]
