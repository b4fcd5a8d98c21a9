"""The exceptions for faults that the user can mend."""


class InputError(ValueError):
    """A fault in the user's data, options or model. The message names the culprit and the remedy.

    The command line prints it without a traceback and exits with status 2.
    """


class PixelsError(InputError):
    """An image or a video that cannot be decoded or processed, however the conversation is written."""


class SamplerLostError(InputError):
    """No server is left, or one refuses a request. A run saves a checkpoint before it lets this through."""


def first_line(error: BaseException) -> str:
    """What another library's error says, short enough to quote."""
    return str(error).strip().partition("\n")[0]
