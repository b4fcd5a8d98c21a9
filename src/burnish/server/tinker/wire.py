"""Decodes the Tinker SDK's JSON and `forward_backward` messages, and encodes the replies to the latter."""

import json
from collections.abc import Mapping
from itertools import groupby
from typing import Any, TypeVar

import numpy as np
from google.protobuf.message import DecodeError
from pydantic import BaseModel, ValidationError
from tinker.proto import tinker_public_pb2 as pb

from burnish.errors import InputError
from burnish.sequence import FloatArray, Sequence
from burnish.server.hosted_model import HostedModel
from burnish.server.tinker.inputs import PromptReader, TensorReader, checked_ids, float_bytes, from_proto
from burnish.server.tinker.model_queue import RequestPart

Json = dict[str, Any]
Message = TypeVar("Message", bound=BaseModel)


def read_json(body: bytes) -> Json:
    try:
        value = json.loads(body)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise InputError("The body is malformed: it is no JSON object.")
    return value


def read_message(kind: type[Message], body: bytes | Json) -> Message:
    try:
        return kind.model_validate(read_json(body) if isinstance(body, bytes) else body)
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"]))
        raise InputError(f"The request is malformed, at {place!r:.100}: {fault['msg']:.200}.") from None


def read_forward(body: bytes) -> pb.ForwardBackwardRequest:
    """Decode a body. Other faults are found later, so that the call keeps its place in its model's queue."""
    try:
        return pb.ForwardBackwardRequest.FromString(body)
    except DecodeError:
        raise InputError("The body is malformed: it is no ForwardBackwardRequest in protobuf.") from None


def loss_config(call: pb.ForwardBackwardRequest) -> dict[str, float]:
    for name, value in call.loss_fn_config_v2.items():
        if not value.HasField("number"):
            raise InputError(f"loss_fn_config[{name!r:.60}] must be a number.")
    return dict(call.loss_fn_config) | {name: value.number for name, value in call.loss_fn_config_v2.items()}


def request_part(call: pb.ForwardBackwardRequest) -> RequestPart:
    sizes = list(map(_num_bytes, call.data))
    return RequestPart(call.seq_id, len(sizes), sum(sizes), sum(sizes[:1]))


def sequences(call: pb.ForwardBackwardRequest, hosted: HostedModel) -> list[Sequence]:
    """Return one sequence for each datum. The client has shifted the targets already, so every position is scored."""
    if call.head_losses or any(datum.head_loss_fn_inputs for datum in call.data):
        raise InputError("head_losses are not supported: the models here have no extra output heads.")
    if not call.data:
        raise InputError("The request has no datums.")
    prompts, tensors, found = PromptReader(hosted), TensorReader(), []
    for index, datum in enumerate(call.data):
        try:
            found.append(_sequence(datum, prompts, tensors, hosted.vocab_size))
        except InputError as error:
            raise InputError(f"Datum {index}: {error}") from error
    return found


def forward_reply(logprobs: list[FloatArray], metrics: Mapping[str, float]) -> bytes:
    """Encode a reply. `logprobs` has an array for each datum, in the shape of its targets."""
    reply = pb.ForwardBackwardOutput(loss_fn_output_type="ArrayRecord", metrics=metrics)
    for width, arrays in groupby(logprobs, key=lambda array: array.shape[1:]):
        parts = list(map(float_bytes, arrays))
        offsets = np.cumsum([0, *map(len, parts)], dtype="<i8").tobytes()
        batched = pb.BatchedTensor(data=b"".join(parts), offsets=offsets, dtype=pb.DTYPE_FLOAT32, trailing_shape=width)
        reply.loss_fn_outputs.add(fields={"logprobs": batched}, num_datums=len(parts))
    return reply.SerializeToString()


def _num_bytes(datum: pb.Datum) -> int:
    """Count the bytes of a datum as the SDK does when it splits a batch."""
    total = sum(len(chunk.encoded_text.tokens) + len(chunk.image.data) for chunk in datum.model_input)
    for tensor in datum.loss_fn_inputs.values():
        sparse = tensor.sparse_csr
        total += sum(map(len, (tensor.dense, sparse.values, sparse.crow_indices, sparse.col_indices)))
    return total


def _sequence(datum: pb.Datum, prompts: PromptReader, tensors: TensorReader, vocab_size: int) -> Sequence:
    prompt = prompts.read(map(from_proto, datum.model_input), "model_input")
    columns = {name: tensors.read(tensor, f"{name:.60}") for name, tensor in datum.loss_fn_inputs.items()}
    targets = columns.pop("target_tokens", None)
    if targets is None or targets.dtype.kind != "i":
        raise InputError("loss_fn_inputs needs target_tokens, as int64.")
    if len(targets) != len(prompt.tokens):
        raise InputError(
            f"model_input has {len(prompt.tokens)} tokens, but target_tokens has {len(targets)}. "
            "Give one target for each position."
        )
    for name, column in columns.items():
        if column.shape != targets.shape:
            raise InputError(
                f"{name:.60} has the shape {list(column.shape)}, but target_tokens has {list(targets.shape)}. "
                "Give one number for each target."
            )
    targets, at = checked_ids(targets, vocab_size, "target_tokens"), np.arange(len(targets))
    columns = {name: column.astype(np.float32) for name, column in columns.items()}
    if targets.ndim == 1:
        return Sequence(prompt.tokens, at, targets, columns, media=prompt.media)
    return Sequence(prompt.tokens, at, targets[:, 0], columns, candidates=targets, media=prompt.media)
