"""Long RoPE and dynamic scaling choose frequencies by length. No sequence may get those of another in its batch."""

import asyncio

import numpy as np
import pytest
import torch
import transformers
from decoders import generate_sampler
from plain import distance, take_gradient
from tiny import letter_tokenizer, tiny_model

from burnish import InputError, Learner, Sampler, SamplingParams, Sequence
from burnish.learner.plan import plan
from burnish.objectives import CrossEntropy
from burnish.rollouts.reward_models import RewardModel

THRESHOLD = 40
LONG = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [8.0] * 4, "factor": 4.0}
LONG |= {"original_max_position_embeddings": THRESHOLD}
DYNAMIC = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 100.0}
PLAIN = {"rope_type": "default", "rope_theta": 1e4}
MODELS = {
    "long": ("phi3", LONG, {"original_max_position_embeddings": THRESHOLD, "max_position_embeddings": 160}),
    "dynamic": ("llama", DYNAMIC, {"max_position_embeddings": THRESHOLD}),
    "in some layers": (
        "gemma3_text",
        {"full_attention": DYNAMIC, "sliding_attention": PLAIN},
        {"max_position_embeddings": THRESHOLD, "layer_types": ["sliding_attention", "full_attention"]},
    ),
}
TEXT = np.random.default_rng(0).integers(2, 64, 80)


def model_of(kind, **more):
    """A new one each time, since dynamic scaling remembers the longest input that it has seen."""
    architecture, rope, options = MODELS[kind]
    return tiny_model(architecture, rope_parameters=dict(rope), **options | more)


def alone(model, tokens):
    """[L, V] logprobs from plain transformers."""
    model(torch.tensor([[0]]))
    return model(torch.tensor(np.array([tokens]))).logits[0].log_softmax(-1)


@pytest.mark.parametrize(
    ("kind", "layout"), [*((kind, "tree") for kind in MODELS), ("long", "rows"), ("dynamic", "packed")]
)
def test_a_sequence_has_the_logprobs_and_the_gradient_that_it_has_alone(kind, layout):
    learner, plain = Learner(model_of(kind), bf16=False, layout=layout, activation_checkpointing=True), model_of(kind)
    lengths = (70, 12, THRESHOLD, THRESHOLD + 1, 55, 70)
    sequences = [Sequence.from_completion(TEXT[:8], TEXT[8:length]).with_columns(weights=1) for length in lengths]
    learner.model(torch.tensor(TEXT[None]))  # as a callback might
    for sequence, found in zip(sequences, learner.forward(sequences), strict=True):
        expected = alone(plain, sequence.tokens)[sequence.at, sequence.targets]
        torch.testing.assert_close(found.logprobs, expected, atol=1e-4, rtol=0)
        (-expected.sum()).backward()
    learner.forward_backward(sequences, CrossEntropy())
    assert distance(take_gradient(learner.model), take_gradient(plain)) < 1e-4


def test_sequences_share_a_prompt_if_they_are_scaled_alike_and_the_plan_knows_it():
    learner = Learner(model_of("long"), bf16=False)
    sequences = [Sequence.from_completion(TEXT[:10], [n] * n).with_columns(weights=1) for n in (5, 6, 40, 50)]
    computed = learner.forward_backward(sequences, CrossEntropy()).metrics["tokens/computed"]
    [(_, planned)] = plan([[learner.policy.footprint(s, whole=False)] for s in sequences], "tree", 1000)
    assert computed == planned == 2 * 10 + 4 + 5 + 39 + 49


def test_scaling_by_code_of_the_models_own_is_refused_where_it_would_start():
    model = model_of("long")
    del model.model.rotary_emb.original_max_seq_len  # so that it is not known for one of transformers' own
    learner = Learner(model, bf16=False)
    learner.forward([Sequence.from_completion(TEXT[:8], TEXT[8:THRESHOLD])])
    with pytest.raises(InputError, match=f"Past {THRESHOLD}"):
        learner.forward([Sequence.from_completion(TEXT[:8], TEXT[8:])])


@pytest.mark.parametrize("make", [Sampler, generate_sampler])
@pytest.mark.parametrize("kind", ["long", "dynamic"])
def test_a_completion_is_sampled_as_it_is_alone(kind, make):
    sampler, plain = make(Learner(model_of(kind), bf16=False).policy), model_of(kind)
    prompts = [TEXT[:length] for length in (60, 20, THRESHOLD - 3, THRESHOLD, 50)]
    params = SamplingParams(max_tokens=8, temperature=0)

    async def at_once():
        return await asyncio.gather(*(sampler.sample(prompt, params) for prompt in prompts))

    batched = zip(prompts, sampler.generate(prompts, params), asyncio.run(at_once()), strict=True)
    for prompt, [together], [awaited] in batched:
        [[single]] = sampler.generate([prompt], params)
        for found in (together, awaited):
            assert found.tokens.tolist() == single.tokens.tolist() and len(found.tokens) == 8
            np.testing.assert_allclose(found.logprobs, single.logprobs, atol=1e-4)
        # Dynamic scaling changes with every token past the threshold, and a cache keeps its earlier keys.
        exact = 8 if kind == "long" else max(THRESHOLD + 2 - len(prompt), 1)
        for count, token in enumerate(single.tokens[:exact]):
            expected = alone(plain, [*prompt, *single.tokens[:count]])[-1, token]
            assert single.logprobs[count] == pytest.approx(expected.item(), abs=1e-4)


@pytest.mark.parametrize("kind", ["long", "dynamic"])
def test_a_reward_model_scores_a_text_as_it_does_alone(kind):
    tokenizer = letter_tokenizer()
    config = model_of(kind, vocab_size=len(tokenizer), num_labels=1).config
    judge = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    texts = ["abcde" * 9, "abcde" * 7, "abcde" * 8, "abcde" * 10]
    found = RewardModel(judge, tokenizer, device=torch.device("cpu"))(texts, [""] * 4)
    for text, reward in zip(texts, found, strict=True):
        judge(torch.tensor([[0]]))
        assert reward == pytest.approx(judge(torch.tensor([tokenizer.encode(text)])).logits.item(), abs=1e-4)
