"""A model that is given by name is read in the dtype that is needed, and never held twice."""

import sys
from pathlib import Path

import pytest
import torch
import transformers
from plain import flat_weights, forest
from tiny import tiny_model

from burnish import DPOConfig, Learner
from burnish.model.load import load_model
from burnish.trainers.loading import load_reference


@pytest.mark.parametrize("architecture", ["gemma2", "gpt_oss", "qwen3_next"])
def test_a_named_reference_in_bf16_gives_the_logprobs_of_the_policy(architecture, tmp_path):
    tiny_model(architecture, hidden_size=24).save_pretrained(tmp_path)
    learner, sequences = Learner(tmp_path, bf16=True), forest(0)[:3]
    learner.attach("reference", tmp_path)
    assert learner.attached["reference"].model.get_input_embeddings().weight.dtype == torch.bfloat16
    for ours, theirs in zip(learner.forward(sequences), learner.forward(sequences, weights="reference"), strict=True):
        assert torch.equal(ours.logprobs, theirs.logprobs)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_file_is_mapped_only_if_its_weights_are_used_as_they_are(dtype, tmp_path, monkeypatch):
    def convert(*arguments, **options):
        result = original(*arguments, **options)
        mapped.append(str(tmp_path) in Path("/proc/self/maps").read_text())
        return result

    (saved := tiny_model().bfloat16()).save_pretrained(tmp_path)
    mapped, original = [], transformers.modeling_utils.convert_and_load_state_dict_in_model
    monkeypatch.setattr("transformers.modeling_utils.convert_and_load_state_dict_in_model", convert)
    model = load_model(tmp_path, torch.device("cpu"), dtype)
    assert mapped == [dtype == torch.bfloat16]
    torch.testing.assert_close(model.state_dict(), saved.to(dtype).state_dict(), atol=0, rtol=0)


def test_a_named_reference_that_follows_the_model_starts_from_its_exact_weights(tmp_path):
    (saved := tiny_model(seed=1)).save_pretrained(tmp_path)
    learner = Learner(tiny_model(), bf16=True)
    load_reference(learner, DPOConfig(tmp_path, sync_ref_model=True), str(tmp_path))
    assert torch.equal(flat_weights(learner.attached["reference"].model), flat_weights(saved))
