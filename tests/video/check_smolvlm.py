"""The real SmolVLM-256M-Instruct, for one step of each method. Run by `make test-smolvlm`."""

import pytest
from pictured import build, check_sight, says
from PIL import Image
from tiny import VLM

RED, BLUE = (says(Image.new("RGB", (64, 48), colour), "What colour is this?") for colour in ("red", "blue"))


@pytest.mark.parametrize("method", ["SFT", "DPO", "GRPO"])
def test_a_method_trains_on_what_the_plain_model_sees(method, tmp_path):
    options = {"processor_kwargs": {"do_image_splitting": False}, "learning_rate": 1e-5}
    trainer = build(method, VLM, [RED], tmp_path, options=options)
    weight = trainer.model.model.vision_model.embeddings.patch_embedding.weight
    before = weight.detach().clone()
    check_sight(trainer, [RED], BLUE, atol=1e-3)
    assert not weight.equal(before)
