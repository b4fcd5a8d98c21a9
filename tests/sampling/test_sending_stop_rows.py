"""A server follows an adapter that trains the head's row for a stop."""

import pytest
from peft import LoraConfig
from sampling.test_weight_sending import OnCpu, assert_follows
from tiny import tiny_model
from vllm_stand_in import StandIn

from burnish import Learner
from burnish.sampling import VLLMSampler


@pytest.mark.parametrize(("tied", "kind"), [(False, StandIn), (True, StandIn), (True, OnCpu)])
def test_the_row_of_a_stop_reaches_the_server(tied, kind, tmp_path):
    def model():
        made = tiny_model(tie_word_embeddings=tied)
        made.lm_head.weight.data[3] = made.lm_head.weight.data[4]
        return made

    learner = Learner(model(), peft_config=LoraConfig(), device="cpu", bf16=False, stop_tokens=[3])
    assert learner.model.active_peft_config.trainable_token_indices
    with kind(model(), lora=False) as server, VLLMSampler(learner, [server.url], weights_dir=tmp_path) as sampler:
        assert_follows(learner, sampler)
