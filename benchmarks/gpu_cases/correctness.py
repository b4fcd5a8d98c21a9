"""Stage 1: the fast paths give the right numbers."""

import gc
from functools import partial
from statistics import fmean

import peft
import torch
from floor import cache_bytes
from random_models import random_model, word_tokenizer
from workloads import VOCABULARY

from burnish import GRPOConfig, GRPOTrainer, Sampler, SamplingParams
from burnish.model.hardware import choose_dtype
from burnish.objectives import CrossEntropy
from gpu_cases.case import Case, Skipped
from gpu_cases.fast_paths import fast_learner, measure_fast_paths
from gpu_cases.reference import (
    FP32_LIMIT,
    branching,
    distance,
    gap,
    learner_logprobs,
    lora,
    plain_copy,
    plain_gradient,
    plain_logprobs,
    random_prompts,
    sequences_of,
    shortfall,
    take_gradient,
)

ROUNDING = 2  # in bf16, an error may be this many times that of transformers itself


def model_for(check, architecture, layers=4):
    """Untied and with large weights, so that a wrong mask, position or page changes the logprobs a lot."""
    spread = 0.1 if check.small else 0.03
    changes = {"num_hidden_layers": layers, "tie_word_embeddings": False, "initializer_range": spread}
    return random_model(architecture, small=check.small, **changes)


def limit_memory(more):
    """Let this process allocate only `more` bytes beyond what it holds."""
    gc.collect()
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, (torch.cuda.memory_reserved() + more) / total))


def require_gpu():
    if not torch.cuda.is_available():
        raise Skipped("Only a GPU's memory can be limited.")


def numbers(check, architecture, *, adapter=False, bf16=None):
    """The compiled learner and the replayed sampler, against transformers in fp32."""
    model = model_for(check, architecture)
    if adapter:  # a new adapter adds nothing, so this one starts from random weights
        model = peft.get_peft_model(model, lora(init_lora_weights=False)).eval()
    dtype = choose_dtype(model.device, bf16)
    exact, rounded = plain_copy(model), plain_copy(model, dtype)
    learner = fast_learner(model, bf16=bf16)

    def limit(rounding):
        return max(FP32_LIMIT, ROUNDING * rounding)

    sequences = branching(model)
    learner.forward_backward(sequences, CrossEntropy())
    expected = plain_gradient(exact, sequences)
    most = limit(distance(plain_gradient(rounded, sequences), expected))
    check.measure("gradient_error", distance(take_gradient(model), expected), at_most=most)
    expected = plain_logprobs(exact, sequences)
    most = limit(gap(plain_logprobs(rounded, sequences), expected))
    check.measure("logprob_error", gap(learner_logprobs(learner, sequences), expected), at_most=most)

    sampler, prompts = Sampler(learner.policy), random_prompts(model, (333, 150, 7))
    sequences, sampled = sequences_of(prompts, sampler.generate(prompts, SamplingParams(120), n=3))
    expected, learned = plain_logprobs(exact, sequences), learner_logprobs(learner, sequences)
    most = limit(gap(plain_logprobs(rounded, sequences), expected))
    check.measure("sampler_logprob_error", gap(sampled, expected), at_most=most)
    check.measure("sampler_to_learner_gap", gap(sampled, learned), at_most=most)
    check.measure("largest_sampler_to_learner_gap", float((sampled - learned).abs().max()))
    check.measure("dtype", str(dtype))
    measure_fast_paths(check, learner, sampler)


def measure_tokens(check, label, sampler, reference, prompts, length):
    """Greedy tokens must be the model's own, and drawn ones must have its logprobs. Ties may fall either way."""
    greedy, _ = sequences_of(prompts, sampler.generate(prompts, SamplingParams(length, temperature=0)))
    check.measure(f"{label}_greedy_shortfall", shortfall(reference, greedy), at_most=FP32_LIMIT)
    drawn, logprobs = sequences_of(prompts, sampler.generate(prompts, SamplingParams(length), n=2))
    error = float((logprobs - plain_logprobs(reference, drawn)).abs().max())
    check.measure(f"{label}_largest_logprob_error", error, at_most=FP32_LIMIT)
    return drawn, logprobs


def replay(check):
    """Graphs that were captured before an update must read the new weights, and no page of the old ones."""
    model = model_for(check, "qwen3")
    reference, learner = plain_copy(model), fast_learner(model, bf16=False)
    sampler, prompts = Sampler(learner.policy), random_prompts(model, (333, 150, 16, 7))
    with sampler.episodes():
        drawn, before = measure_tokens(check, "before", sampler, reference, prompts, 70)
        learner.forward_backward(branching(model), CrossEntropy())
        learner.optim_step(learning_rate=1e-3)
        reference.load_state_dict(model.state_dict())
        measure_tokens(check, "after", sampler, reference, prompts, 70)
    check.measure("change_by_update", gap(plain_logprobs(reference, drawn), before), at_least=10 * FP32_LIMIT)
    measure_fast_paths(check, learner, sampler)


def full_cache(check):
    """With room for half of their keys and values, requests are set aside, and still get the right tokens."""
    require_gpu()
    model, rows, length = model_for(check, "qwen3", layers=16), 64, 500
    reference, learner = plain_copy(model), fast_learner(model, bf16=False)
    sampler, prompts = Sampler(learner.policy), random_prompts(model, [40] * rows)
    # Compiling and tuning take memory of their own, so they come before the limit.
    sampler.generate(prompts, SamplingParams(4), n=2)
    limit_memory(2 * rows * length * cache_bytes(learner.policy) // 2)
    drawn, logprobs = sequences_of(prompts, sampler.generate(prompts, SamplingParams(length), n=2))
    torch.cuda.set_per_process_memory_fraction(1.0)
    check.measure(
        "largest_logprob_error", float((logprobs - plain_logprobs(reference, drawn)).abs().max()), at_most=FP32_LIMIT
    )
    check.measure("preemptions", sampler.stats.preemptions, at_least=1)
    check.measure("tokens", len(logprobs), at_least=2 * rows * length)
    measure_fast_paths(check, learner, sampler)


def out_of_memory(check):
    """A pass that really runs out of memory is run again in pieces, and gives the same gradient."""
    require_gpu()
    model = model_for(check, "qwen3", layers=8)
    sequences, learner = branching(model, prompts=[300] * 8, answers=(300, 200)), fast_learner(model, bf16=False)
    torch.cuda.reset_peak_memory_stats()
    learner.forward_backward(sequences, CrossEntropy())
    needed = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    expected = take_gradient(model)
    limit_memory(2 * expected.nbytes + needed // 2)
    learner.forward_backward(sequences, CrossEntropy())
    torch.cuda.set_per_process_memory_fraction(1.0)
    check.measure("gradient_error", distance(take_gradient(model), expected), at_most=FP32_LIMIT)
    check.measure("failed_allocations", torch.cuda.memory_stats()["num_ooms"], at_least=1)


def right_parity(completion_ids, parity, **_):
    return [fmean(token % 2 == each for token in ids) for ids, each in zip(completion_ids, parity, strict=True)]


def toy_grpo(check):
    """A tiny model learns to write even or odd ids as its prompt says. One that ignored the prompt would get half."""
    steps, resumed_at = 100, 20
    rows = [{"prompt": word, "parity": index % 2} for index, word in enumerate(VOCABULARY.split()[:4])]

    def rewards(output, checkpoint=None):
        model = random_model("qwen3", small=True, eos_token_id=0)
        sizes = {"per_device_train_batch_size": 64, "num_generations": 16, "max_completion_length": 4}
        timing = {"max_steps": steps, "save_steps": resumed_at, "logging_steps": 1, "disable_tqdm": True}
        config = GRPOConfig(str(output), learning_rate=1e-3, torch_compile=True, report_to="none", **sizes, **timing)
        tokenizer = word_tokenizer(model.config.vocab_size)
        trainer = GRPOTrainer(model, right_parity, config, rows, processing_class=tokenizer)
        trainer.train(resume_from_checkpoint=checkpoint)
        return [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]

    whole = rewards(check.folder / "whole")
    check.measure("first_reward", whole[0], at_most=0.7)
    check.measure("last_reward", fmean(whole[-5:]), at_least=0.8)
    resumed = rewards(check.folder / "resumed", str(check.folder / "whole" / f"checkpoint-{resumed_at}"))
    check.measure("last_reward_resumed", fmean(resumed[-5:]), at_least=0.8)
    # That step samples from the saved weights with the saved random numbers, so only rounding can change it.
    check.measure("change_in_first_resumed_reward", abs(resumed[resumed_at] - whole[resumed_at]), at_most=0.02)


CASES = {
    "heads-128": Case(partial(numbers, architecture="qwen3")),
    "replay": Case(replay),
    "full-cache": Case(full_cache, expects="Memory limits"),
    "out-of-memory": Case(out_of_memory, expects="Memory ran out"),
    "toy-grpo": Case(toy_grpo),
    "lora": Case(partial(numbers, architecture="qwen3", adapter=True)),
    "heads-64": Case(partial(numbers, architecture="llama")),
    "heads-256-windows-caps": Case(partial(numbers, architecture="gemma2")),
    "experts": Case(partial(numbers, architecture="qwen3_moe")),
    # Random sinks take little weight, so an error in them would hide in bf16's rounding.
    "sinks": Case(partial(numbers, architecture="gpt_oss", bf16=False)),
}
