import io
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pictured import noise
from tinker import types
from tinker.proto.request_conv import forward_backward_request_to_proto
from tinker.proto.response_conv import deserialize_forward_backward_output
from tiny import letter_tokenizer

from burnish import Chat, InputError
from burnish.server.tinker import wire

HOSTED = SimpleNamespace(vocab_size=50, max_length=8, chat=Chat(letter_tokenizer()))
TEXT = types.EncodedTextChunk(tokens=[1, 2, 3])


def png():
    noise(0).save(file := io.BytesIO(), "png")
    return file.getvalue()


def datum(*chunks, **inputs):
    inputs = {"target_tokens": [2, 3, 4], "weights": [0.0, -1.0, 0.5]} | inputs
    inputs = {name: value for name, value in inputs.items() if value is not None}
    return types.Datum(types.ModelInput(chunks=list(chunks or [TEXT])), inputs)


def read(*data, config=None):
    given = types.ForwardBackwardInput(data=list(data), loss_fn="cross_entropy", loss_fn_config=config)
    request = types.ForwardBackwardRequest(forward_backward_input=given, model_id="m", seq_id=7)
    return wire.read_forward(forward_backward_request_to_proto(request).SerializeToString())


def sparse(shape, starts, columns):
    values = [1] * len(columns)
    return types.TensorData(values, "int64", shape, sparse_crow_indices=starts, sparse_col_indices=columns)


def test_every_position_is_scored_against_its_target():
    call = read(datum(types.EncodedTextChunk(tokens=[1]), types.EncodedTextChunk(tokens=[2, 3])), config={"beta": 0.1})
    assert (call.model_id, call.seq_id, call.loss_fn, wire.loss_config(call)) == (
        "m",
        7,
        "cross_entropy",
        {"beta": 0.1},
    )
    (found,) = wire.sequences(call, HOSTED)
    assert (found.tokens.tolist(), found.at.tolist(), found.targets.tolist()) == ([1, 2, 3], [0, 1, 2], [2, 3, 4])
    assert {name: column.tolist() for name, column in found.columns.items()} == {"weights": [0, -1, 0.5]}


def test_sparse_targets_become_candidates():
    targets = torch.zeros(3, 9, dtype=int)
    targets[0, 4], targets[2, 0] = 7, 8
    given = datum(target_tokens=targets, weights=targets / 2)
    assert given.loss_fn_inputs["weights"].sparse_crow_indices
    (found,) = wire.sequences(read(given), HOSTED)
    np.testing.assert_array_equal(found.candidates, targets)
    np.testing.assert_array_equal(found.columns["weights"], targets / 2)


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (datum(types.EncodedTextChunk(tokens=[1, 2, 50])), "model_input holds the token id 50"),
        (datum(target_tokens=[1, -100, 2]), "target_tokens holds the token id -100"),
        (datum(target_tokens=[1, 2]), "3 tokens, but target_tokens has 2"),
        (datum(target_tokens=None), "needs target_tokens"),
        (datum(target_tokens=np.array([1.5, 2, 3])), "int64"),
        (datum(weights=[1.0]), r"weights has the shape \[1\]"),
        (datum(weights=[1.0, np.nan, 1.0]), "weights holds nan"),
        (datum(types.EncodedTextChunk(tokens=[])), "empty"),
        (datum(TEXT, TEXT, TEXT), "at least 9 tokens"),
        (datum(target_tokens=sparse([3, 2**40], [0, 0, 0, 0], [])), "sparse tensors past"),
        (datum(target_tokens=sparse([3, 2], [0, 1, 1, 1], [2])), "indices do not fit"),
        (datum(types.ImageChunk(data=png(), format="png")), "cannot see"),
        (datum(types.ImageChunk(data=png(), format="jpeg")), "format"),
        (datum(types.ImageChunk(data=png()[:60], format="png")), "cannot be read"),
        (datum(types.ImageAssetPointerChunk(location="a.png", format="png", width=1, height=1)), "fetches nothing"),
    ],
)
def test_a_bad_datum_is_named(bad, words):
    with pytest.raises(InputError, match=f"^Datum 1: .*{words}"):
        wire.sequences(read(datum(), bad), HOSTED)


def test_a_message_that_the_sdk_would_not_write_is_refused():
    with pytest.raises(InputError, match="malformed"):
        wire.read_forward(b"\xff\xff")
    call = read(datum())
    call.data[0].loss_fn_inputs["weights"].shape[:] = [2**40]
    with pytest.raises(InputError, match="holds 3 numbers"):
        wire.sequences(call, HOSTED)
    call.data[0].model_input[0].dmel.dmel = b"a"
    with pytest.raises(InputError, match="Audio"):
        wire.sequences(call, HOSTED)


def test_a_text_setting_is_refused_only_once_the_call_has_its_number():
    call = read(datum(), config={"beta": "high"})
    with pytest.raises(InputError, match="beta"):
        wire.loss_config(call)


def test_the_sdk_reads_logprobs_of_uneven_shapes():
    logprobs = [np.random.default_rng(0).random(shape, dtype=np.float32) for shape in [3, 1, (2, 4), (3, 2), 2]]
    reply = deserialize_forward_backward_output(wire.forward_reply(logprobs, {"loss:sum": 1.5}))
    assert reply.metrics == {"loss:sum": 1.5}
    for found, expected in zip(reply.loss_fn_outputs, logprobs, strict=True):
        np.testing.assert_array_equal(found["logprobs"].to_numpy(), expected, strict=True)
