"""TRL's switch for a quieter script."""

import logging
import warnings

from burnish.runtime.logs import log


def init_zero_verbose() -> None:
    """Leave out burnish's notices and other libraries' logs short of errors, and show each warning on one line."""
    logging.getLogger().setLevel(logging.ERROR)
    log.setLevel(logging.WARNING)
    warnings.formatwarning = lambda message, category, *_, **__: f"{category.__name__}: {message}\n"
