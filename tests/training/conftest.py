import signal

import pytest
from resuming import SIGNALS


@pytest.fixture(autouse=True)
def _default_handlers():
    """A shell can start the tests with signals ignored, as `nohup` does."""
    before = {number: signal.signal(number, handler) for number, handler in SIGNALS.items()}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)
