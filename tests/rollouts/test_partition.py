"""Dealing a batch to ranks, and what of an episode is sent back."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from pictured import noise, says

from burnish.data import PromptRow
from burnish.rollouts.rollout import SerializedEpisodes, partition
from burnish.sequence import Episode, Media, Sequence


@pytest.mark.parametrize(
    ("lengths", "count", "sizes"),
    [
        ([5, 6, 7, 8], 2, [2, 2]),
        ([5, 6, 7, 8], 4, [1, 1, 1, 1]),
        ([900, 5, 5, 5], 2, [1, 3]),
        ([5], 2, [1, 0]),
        ([5, 5], 4, [1, 0, 1, 0]),
        ([5, 6], 1, [2]),
    ],
)
def test_shares_are_runs_of_about_as_many_tokens(lengths, count, sizes):
    batch = [PromptRow("row", "", np.zeros(length, int), {}) for length in lengths]
    shards = partition(batch, 100, count)
    assert [len(shard.rows) for shard in shards] == sizes
    assert [row for shard in shards for row in shard.rows] == batch


def test_a_parcel_holds_no_image_of_its_rows_and_any_other_once():
    def media(key):
        return Media(0, 1, key, {"pixel_values": np.full(100_000, len(key), np.uint8)})

    def row():
        return PromptRow("row", says(noise(0, (200, 200)), "Look"), np.arange(2), {}, media=(media("given"),))

    here, there, episodes = row(), row(), []
    for _ in range(3):
        sequence = Sequence.from_completion([0, 1], [2])
        sequence = replace(sequence, media=(media("given"), media("cropped").moved(1)))
        opened = [here.prompt[0] | {"content": [*here.prompt[0]["content"], {"type": "text", "text": " again"}]}]
        episodes.append(Episode(sequence, "stop", np.zeros(1), "It", prompt=opened))
    sent = pickle.dumps(SerializedEpisodes.pack(episodes, [here] * 3))
    assert 100_000 < len(sent) < 105_000
    for episode in pickle.loads(sent).unpack([there] * 3):
        assert [(m.start, m.inputs["pixel_values"][0]) for m in episode.sequence.media] == [(0, 5), (1, 7)]
        assert episode.prompt == says(noise(0, (200, 200)), "Look", " again")
