"""Rows with pictures, a tiny model behind SmolVLM's processor, and the comparison with a plain forward pass."""

import copy

import numpy as np
import torch
import transformers
from PIL import Image
from tiny import VLM
from vision import SEEING

import burnish
from burnish.sequence import Sequence

SMALL = {"size": {"longest_edge": 16}, "max_image_size": {"longest_edge": 8}, "image_seq_len": 4}
METHODS = ("SFT", "DPO", "KTO", "GRPO", "Distillation")


def noise(seed, size=(16, 12), mode="RGB"):
    pixels = np.random.default_rng(seed).integers(256, size=(size[1], size[0], 4), dtype=np.uint8)
    return Image.fromarray(pixels if mode == "RGBA" else pixels[..., :3]).convert(mode)


def part(item):
    if isinstance(item, str):
        return {"type": "text", "text": item}
    return {"type": "video", "video": item} if isinstance(item, np.ndarray) else {"type": "image", "image": item}


def says(*items, role="user"):
    """A list of one message. A string is text, an array is a video, and anything else is an image."""
    return [{"role": role, "content": list(map(part, items))}]


def answer(text):
    return says(text, role="assistant")


def served(processor, messages, *, prompt=True):
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "add_generation_prompt": prompt}
    return processor.apply_chat_template(copy.deepcopy(messages), **options)


def small_processor(**options):
    return transformers.AutoProcessor.from_pretrained(VLM, **SMALL | options)


def save_seeing(folder, processor, architecture="idefics3", *, seed=0, **ids):
    """Save a tiny random model with `processor`, and return the folder's name."""
    options, tokenizer = copy.deepcopy(SEEING[architecture]), processor.tokenizer
    options["text_config"] |= {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    options |= {"image_token_id": processor.image_token_id} | ids
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(architecture, **options)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.data.normal_(std=0.2)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def every_other(completions, **_):
    return [float(n % 2) for n in range(len(completions))]


def build(method, model, prompts, folder, *, options=None, **arguments):
    """A trainer whose one step takes every prompt."""
    config = {"max_steps": 1, "per_device_train_batch_size": len(prompts), "gradient_accumulation_steps": 1}
    config |= {"learning_rate": 1e-3, "use_cpu": True, "bf16": False, "save_strategy": "no", "disable_tqdm": True}
    rows = [{"prompt": prompt} for prompt in prompts]
    if method in ("SFT", "KTO", "GKD"):
        labels = [{"label": n % 2 == 0} if method == "KTO" else {} for n in range(len(rows))]
        rows = [row | {"completion": answer(f"It is {n}.")} | labels[n] for n, row in enumerate(rows)]
    elif method in ("DPO", "Reward"):
        rows = [row | {"chosen": answer("Yes."), "rejected": answer("Not so.")} for row in rows]
    elif method not in ("OnlineDPO", "PPO"):
        config["max_completion_length"] = 3
    if method in ("GRPO", "RLOO", "SDPO", "SDFT"):
        config |= {"num_generations": 2, "per_device_train_batch_size": 2 * len(prompts)}
        rows = [row | {"privileged_context": "A hint."} for row in rows]
    if method in ("GRPO", "RLOO", "SDPO", "OnlineDPO", "PPO"):
        arguments.setdefault("reward_funcs", every_other)
    if method in ("GKD", "OnlineDPO"):
        config["max_new_tokens"] = 3
    if method in ("GKD", "Distillation"):
        arguments.setdefault("teacher_model", model)
    args = getattr(burnish, f"{method}Config")(str(folder), **config | (options or {}))
    return getattr(burnish, f"{method}Trainer")(model=model, args=args, train_dataset=rows, **arguments)


def train_watched(trainer):
    """Train, and return every sequence that the learner was given."""
    learner, seen = trainer.learner, []
    forward, backward = learner.forward, learner.forward_backward
    learner.forward = lambda given, *more, **options: seen.extend(given) or forward(given, *more, **options)
    learner.forward_backward = lambda units, *more, **options: (
        seen.extend(sequence for unit in units for sequence in unit) or backward(units, *more, **options)
    )
    trainer.train()
    del learner.forward, learner.forward_backward
    return seen


def plain_logprobs(model, inputs, completion):
    """Of `completion` after the processor's `inputs`, from the model's own forward pass."""
    inputs, tail = dict(inputs), torch.tensor(completion)[None]
    for name in [name for name in inputs if name.endswith("token_type_ids")]:
        inputs[name] = torch.cat([inputs[name], torch.zeros_like(tail[:, :-1])], 1)
    inputs["input_ids"] = torch.cat([inputs["input_ids"], tail[:, :-1]], 1)
    del inputs["attention_mask"]
    with torch.no_grad():
        logits = model(**inputs, use_cache=False).logits[0, -len(completion) :]
    return logits.log_softmax(-1).gather(1, tail.T)[:, 0]


def check_sight(trainer, prompts, altered, *, atol=1e-4):
    """Train, then compare what was trained on with the plain model. `altered` is the first prompt with other pixels."""
    sequences, processor = train_watched(trainer), trainer.processing_class
    inputs = [served(processor, prompt) for prompt in prompts]
    ids = [given["input_ids"][0].tolist() for given in inputs]
    owners = [ids.index(sequence.prompt.tokens.tolist()) for sequence in sequences]
    assert set(owners) == set(range(len(prompts)))
    placeholders = [getattr(processor, f"{kind}_token_id", -1) for kind in ("image", "video")]
    found = [scores.logprobs for scores in trainer.learner.forward(sequences)]
    for sequence, owner, logprobs in zip(sequences, owners, found, strict=True):
        # The plain model raises if it is fed a sampled placeholder, so the comparison ends with that.
        length = 1 + np.flatnonzero(np.isin(sequence.targets, placeholders)).min(initial=len(sequence.targets))
        expected = plain_logprobs(trainer.model.eval(), inputs[owner], sequence.targets[:length])
        torch.testing.assert_close(logprobs[:length], expected, atol=atol, rtol=1e-4)
    first = owners.index(0)
    other = Sequence.from_completion(trainer.chat.prompt(altered), sequences[first].targets)
    assert other.tokens.tolist() == sequences[first].tokens.tolist()
    assert (trainer.learner.forward([other])[0].logprobs - found[first]).abs().max() > 10 * atol
    return sequences
