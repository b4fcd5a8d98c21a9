"""Images through the real SDK, on a tiny model behind SmolVLM's processor."""

import io

import numpy as np
import pytest
import tinker
import torch
import transformers
from pictured import noise, save_seeing, small_processor
from PIL import Image
from serving import PATIENCE, logprobs, serving, train_steps
from tinker import types


@pytest.fixture(scope="module")
def processor():
    return small_processor()


@pytest.fixture(scope="module")
def server(tmp_path_factory, processor):
    folder = tmp_path_factory.mktemp("server")
    with serving(save_seeing(folder / "model", processor), folder) as server:
        yield server


def shown(processor, image, words, format="png"):
    """A datum that teaches `words` after the image, and the processor's own inputs for the same."""
    image.save(file := io.BytesIO(), format)
    text, images = [f"Look:<image>{words}"], [[Image.open(file)]]
    inputs = processor(text=text, images=images, add_special_tokens=False, return_tensors="pt")
    before, after = (processor.tokenizer.encode(part, add_special_tokens=False) for part in ("Look:", words))
    targets = inputs["input_ids"][0, 1:].tolist()
    count = len(targets) + 1 - len(before + after)
    chunks = [
        types.EncodedTextChunk(tokens=before),
        types.ImageChunk(data=file.getvalue(), format=format, expected_tokens=count),
        types.EncodedTextChunk(tokens=after[:-1]),
    ]
    weights = [0.0] * (len(targets) - len(after)) + [1.0] * len(after)
    columns = {"target_tokens": targets, "weights": weights}
    return types.Datum(model_input=types.ModelInput(chunks=chunks), loss_fn_inputs=columns), inputs


def test_images_score_as_in_the_plain_model_and_are_told_apart_after_training(server, processor):
    pairs = [shown(processor, noise(0), " a red cat"), shown(processor, noise(1), " a blue dog", "jpeg")]
    data = [datum for datum, _ in pairs]
    model = transformers.AutoModelForImageTextToText.from_pretrained(server.model)
    with server.client() as service:
        trainer = server.trainer(service, rank=8)
        for found, (_, inputs) in zip(logprobs(trainer, data), pairs, strict=True):
            with torch.no_grad():
                scores = model(**inputs).logits[0, :-1].log_softmax(-1)
            np.testing.assert_allclose(found, scores.gather(1, inputs["input_ids"][0, 1:, None])[:, 0], atol=1e-4)
        train_steps(trainer, 40, data, types.AdamParams(learning_rate=0.005, eps=1e-6))
        sampler = trainer.save_weights_and_get_sampling_client().result(PATIENCE)
        params = types.SamplingParams(max_tokens=2, temperature=0)
        article = types.EncodedTextChunk(tokens=data[0].model_input.chunks[2].tokens[:1])
        prompts = [types.ModelInput(chunks=[*datum.model_input.chunks[:2], article]) for datum in data]
        asked = [sampler.sample(prompt, 1, params) for prompt in prompts]
        said = [processor.tokenizer.decode(reply.result(PATIENCE).sequences[0].tokens) for reply in asked]
    assert said == [" red cat", " blue dog"]


def test_a_wrong_count_of_an_images_tokens_is_refused_with_the_right_one(server, processor):
    datum, _ = shown(processor, noise(0), " a red cat")
    image = datum.model_input.chunks[1]
    wrong = types.ModelInput(chunks=[types.ImageChunk(data=image.data, format="png", expected_tokens=1)])
    with server.client() as service:
        sampler = service.create_sampling_client(base_model=server.model).result(PATIENCE)
        with pytest.raises((tinker.TinkerError, ValueError), match=f"makes {image.expected_tokens} tokens"):
            sampler.sample(wrong, 1, types.SamplingParams(max_tokens=1)).result(PATIENCE)
