"""The exceptions for faults that the user can mend."""

from burnish.runtime.redaction import redacted
from burnish.runtime.terminal import visible


class InputError(ValueError):
    """A fault in the user's data, options or model. The message names the culprit and the remedy.

    The command line prints it without a traceback and exits with status 2.
    """

    def __str__(self) -> str:
        """Hide secrets and terminal escapes, since the message may quote anything and any program may print it."""
        return visible(redacted(super().__str__()))


class PixelsError(InputError):
    """An image or a video that cannot be decoded or processed, however the conversation is written."""


class UserCodeError(InputError):
    """An exception in a function of the user's, which is its cause."""


class SamplerLostError(InputError):
    """No server is left, or one refuses a request. A run saves a checkpoint before it lets this through."""


def unknown_format(place: object, found: object, known: int) -> InputError:
    return InputError(f"{place} has format version {found}, and this burnish reads {known}. Upgrade burnish.")


def first_line(error: BaseException) -> str:
    """Return what another library's error says, short enough to quote."""
    message: str = redacted(str(error))
    return message.strip().partition("\n")[0]


def require_one_precision(bf16: bool | None, fp16: bool | None) -> None:
    if bf16 and fp16:
        raise InputError("bf16 and fp16 are both True. Set one, or neither to have the precision chosen.")
