"""Which keys that nobody reads stop a run, and which are only named."""

import pytest

from burnish import InputError
from burnish.chat import unread


@pytest.mark.parametrize(
    ("key", "value", "within"),
    [
        ("mask", True, "messages[]"),
        ("mask", "User", "messages[]"),
        ("doTrain", "false", "messages[]"),
        ("label", False, "messages[]"),
        ("label_ids", [-100, 3], "messages[]"),
        ("is_target", 0, "messages[]"),
        ("loss_detail", [{"from": 1}], "messages[]"),
        ("tool_input", {"a": 1}, "messages[]"),
        ("args", {"a": 1}, "messages[]"),
        ("toolInvocations", [{"a": 1}], "messages[]"),
        ("tool_responses", [{"a": 1}], "messages[]"),
        ("raw_args", "{}", "messages[].tool_calls[]"),
        ("images", ["a.png"], "messages[]"),
        ("image_source", "a.png", "messages[]"),
        ("audio", {"id": "a"}, "messages[]"),
    ],
)
def test_a_key_that_may_change_what_is_trained_is_refused(key, value, within):
    with pytest.raises(InputError, match=key):
        unread.check_key(key, value, within)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("label", "greeting"),
        ("labels", {"name": ["quality"], "value": [0.5]}),
        ("skip_reason", "none"),
        ("train_split", "a"),
        ("target", "everyone"),
        ("sampling_params", {"temperature": 1}),
        ("input_tokens", 12),
        ("source_file", "a.json"),
        ("speech_act", "inform"),
        ("image_size", [2, 2]),
        ("call_time", "noon"),
        ("tools_used", ["a"]),
        ("invalid_tool_calls", []),
    ],
)
def test_metadata_is_named_and_never_stops_a_run(key, value):
    with unread.collecting() as names:
        unread.check_key(key, value, "messages[]")
    assert list(names) == [f"messages[].{key}"]
