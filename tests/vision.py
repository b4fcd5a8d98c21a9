"""Tiny random vision-language models, and media for them that no processor has made."""

import numpy as np
import torch
import transformers

from burnish.sequence import Media, Prompt

IMAGE, VIDEO, OPEN, CLOSE = 60, 61, 62, 63
_TEXT = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "pad_token_id": 0}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "bos_token_id": 1, "eos_token_id": 2}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}}
_PATCHES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_PATCHES |= {"image_size": 8, "patch_size": 2}
_GRID = {"depth": 2, "num_heads": 2, "patch_size": 2, "temporal_patch_size": 2, "spatial_merge_size": 2}
_MARKS = {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_start_token_id": OPEN, "vision_end_token_id": CLOSE}
_DEEP = {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 32, "deepstack_visual_indexes": [0]}
SEEING = {
    "idefics3": {"text_config": _TEXT, "vision_config": _PATCHES, "image_token_id": IMAGE, "pad_token_id": 0},
    "qwen2_vl": {"text_config": _TEXT | _MROPE, "vision_config": _GRID | {"embed_dim": 16, "hidden_size": 32}} | _MARKS,
    "qwen3_vl": {"text_config": _TEXT | _MROPE, "vision_config": _GRID | _DEEP} | _MARKS,
    "gemma3": {"text_config": _TEXT, "vision_config": _PATCHES, "image_token_index": IMAGE, "mm_tokens_per_image": 4},
}


def tiny_vlm(architecture, seed=0):
    options = {name: dict(value) if isinstance(value, dict) else value for name, value in SEEING[architecture].items()}
    torch.manual_seed(seed)
    model = transformers.AutoModelForImageTextToText.from_config(
        transformers.AutoConfig.for_model(architecture, **options)
    )
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.data.normal_(std=0.2)
    return model.eval()


def picture(architecture, seed, *, video=False):
    """A prompt that holds one random image, whose size depends on the seed where the model allows."""
    rng, more = np.random.default_rng(seed), 1 + seed % 2

    def pixels(*shape):
        return rng.normal(size=shape).astype(np.float32)

    if architecture == "idefics3":
        count, inputs, marks = 4 * more, {"pixel_values": pixels(1, more, 3, 8, 8)}, {}
    elif architecture == "gemma3":
        count, inputs, marks = 4, {"pixel_values": pixels(1, 3, 8, 8)}, {"token_type_ids": np.ones(4, dtype=int)}
    else:
        grid = np.array([[2 if video else 1, 4, 2 + 2 * more]])
        names = ("pixel_values_videos", "video_grid_thw") if video else ("pixel_values", "image_grid_thw")
        count, inputs = grid.prod() // 4, dict(zip(names, (pixels(grid.prod(), 24), grid), strict=True))
        marks = {"mm_token_type_ids": np.full(count, 2 if video else 1)}
    tokens = np.array([OPEN, *[VIDEO if video else IMAGE] * count, CLOSE])
    return Prompt(tokens, (Media(1, 1 + count, f"{seed} {video}", inputs, marks),))


def plain_seeing_logprobs(model, sequence):
    """The model's own forward pass on one sequence, as a processor would feed it."""
    parts, marks = {}, {}
    for media in sequence.media:
        for name, array in media.inputs.items():
            parts.setdefault(name, []).append(torch.tensor(array))
        for name, values in media.token_inputs.items():
            marks.setdefault(name, torch.zeros(1, len(sequence.tokens), dtype=int))[0, media.start : media.stop] = (
                torch.tensor(values)
            )
    inputs = {name: torch.cat(found, int(found[0].ndim == 5)) for name, found in parts.items()} | marks
    inputs = {name: value.to(model.device) for name, value in inputs.items()}
    logits = model(input_ids=torch.tensor(sequence.tokens, device=model.device)[None], use_cache=False, **inputs).logits
    return logits[0].log_softmax(-1)[sequence.at, sequence.targets].cpu()
