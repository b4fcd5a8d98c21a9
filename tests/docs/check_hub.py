"""The guide's command that pushes a model, against a stand-in for the hub."""

from pathlib import Path

import pytest
from docs.listed import slow_check
from docs.manual import steps
from hub_stand_in import standing_in


def test_the_model_reaches_a_private_repository(reader):
    [step] = (step for step in steps("docs/guides/checkpoints.md") if slow_check(step) == Path(__file__).name)
    with pytest.MonkeyPatch.context() as patch, standing_in(patch) as hub:
        reader.take(step)
    assert hub.private["my-org/tuned"]
    assert "model.safetensors" in hub.files["my-org/tuned", "main"]
