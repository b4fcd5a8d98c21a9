"""Images and videos in the learner and the sampler, against the model's own forward pass."""

import numpy as np
import pytest
import torch
from decoders import generate_sampler
from plain import distance, take_gradient
from tiny import tiny_model
from vision import IMAGE, SEEING, picture, plain_seeing_logprobs, tiny_vlm

from burnish import Head, InputError, Learner, Sampler, SamplingParams, Sequence
from burnish.objectives import CrossEntropy
from burnish.sequence import Prompt

pytestmark = pytest.mark.device


def prompts_for(architecture):
    """One image; another with the same tokens; two of different sizes; none; and a video where there can be one."""
    start, one = Prompt.of([3, 4]), picture(architecture, 0)
    prompts = [start.then(one), start.then(picture(architecture, 2)), start.then(one).then(picture(architecture, 1))]
    if architecture == "qwen2_vl":
        prompts.append(start.then(picture(architecture, 3, video=True)).then(one))
    return [prompt.then([5, 6]) for prompt in [*prompts, start]]


@pytest.mark.parametrize("architecture", SEEING)
@pytest.mark.parametrize(
    "options",
    [{}, {"layout": "packed"}, {"layout": "rows"}, {"micro_batch_tokens": 9, "activation_checkpointing": True}],
)
def test_one_gradient_with_media(architecture, options, device):
    learner = Learner(tiny_vlm(architecture), device=device, bf16=False, **options)
    sequences = [
        Sequence.from_completion(prompt, answer).with_columns(weights=1 + index)
        for index, prompt in enumerate(prompts_for(architecture))
        for answer in ([7, 8, 9], [10, 11])
    ]
    learner.forward_backward(sequences, CrossEntropy())
    found = take_gradient(learner.model)
    sum(-float(s.columns["weights"]) * plain_seeing_logprobs(learner.model, s).sum() for s in sequences).backward()
    assert distance(found, take_gradient(learner.model)) < 1e-4
    assert learner.policy.layout == ("rows" if architecture == "gemma3" else options.get("layout", "tree"))


@pytest.mark.parametrize("architecture", SEEING)
@pytest.mark.parametrize(("layout", "make"), [(None, Sampler), ("rows", Sampler), ("rows", generate_sampler)])
def test_samples_see_their_own_media(architecture, layout, make, device):
    learner, prompts = (
        Learner(tiny_vlm(architecture), device=device, bf16=False, layout=layout),
        prompts_for(architecture),
    )
    params = SamplingParams(6, stop_tokens=frozenset(range(60, 64)))
    for prompt, group in zip(prompts, make(learner.policy).generate(prompts, params, n=2), strict=True):
        for completion in group:
            expected = plain_seeing_logprobs(learner.model, Sequence.from_completion(prompt, completion.tokens[:-1]))
            np.testing.assert_allclose(completion.logprobs[:-1], expected.detach(), atol=3e-4)


@pytest.mark.parametrize("architecture", SEEING)
@pytest.mark.parametrize(("layout", "make"), [(None, Sampler), ("rows", Sampler), ("rows", generate_sampler)])
def test_a_placeholder_without_an_image_is_an_ordinary_token(architecture, layout, make, device):
    model = tiny_vlm(architecture)
    model.get_input_embeddings().weight.data[59] = model.get_input_embeddings().weight.data[IMAGE]
    learner, seen = Learner(model, device=device, bf16=False, layout=layout), picture(architecture, 0)
    [completion] = make(learner.policy).generate([seen.then([IMAGE, 5])], SamplingParams(1))[0]
    [scores] = learner.forward([Sequence.from_completion(seen.then([IMAGE, 5]), completion.tokens)])
    expected = plain_seeing_logprobs(model, Sequence.from_completion(seen.then([59, 5]), completion.tokens)).detach()
    torch.testing.assert_close(scores.logprobs, expected, atol=3e-4, rtol=0)
    np.testing.assert_allclose(completion.logprobs, expected, atol=3e-4)


def test_a_groups_image_is_encoded_once(device):
    learner, prompt = Learner(tiny_vlm("idefics3"), device=device, bf16=False), prompts_for("idefics3")[0]
    sampler, encoded = Sampler(learner.policy), []
    learner.policy.check_media(prompt, "The prompt")
    learner.model.model.vision_model.register_forward_hook(lambda _, __, out: encoded.append(len(out[0])))
    [group] = sampler.generate([prompt], SamplingParams(4), n=8)
    learner.forward_backward(
        [Sequence.from_completion(prompt, c.tokens).with_columns(weights=1) for c in group], CrossEntropy()
    )
    assert encoded == [1, 1]


def test_a_model_that_cannot_see_refuses_images():
    with pytest.raises(InputError, match="cannot see"):
        Learner(tiny_model()).forward([Sequence.from_completion(picture("idefics3", 0), [1])])


def test_an_attached_reference_sees_as_the_model_does(device):
    learner = Learner(tiny_vlm("gemma3"), device=device, bf16=False)
    learner.attach("reference", tiny_vlm("gemma3"))
    [scores] = learner.forward([Sequence.from_completion(prompts_for("gemma3")[0], [7, 8])], Head(reference=True))
    torch.testing.assert_close(scores.reference, scores.logprobs)
