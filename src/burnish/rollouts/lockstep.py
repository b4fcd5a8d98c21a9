"""Keeps episodes in rounds, so that what is decoded together does not depend on how long a tool takes."""

import asyncio


class Lockstep:
    def __init__(self, num_episodes: int) -> None:
        self._num_playing = num_episodes
        self._waiting: dict[int, asyncio.Future[None]] = {}

    async def wait(self, episode: int) -> None:
        """Until every episode that has not ended waits too. They go on in the order of their numbers."""
        loop = asyncio.get_running_loop()
        self._waiting[episode] = turn = loop.create_future()
        loop.call_soon(self._start_round)  # not at once, or the last to come would go first
        await turn

    def leave(self) -> None:
        self._num_playing -= 1
        self._start_round()

    def _start_round(self) -> None:
        if len(self._waiting) == self._num_playing:
            for episode in sorted(self._waiting):
                if not (turn := self._waiting.pop(episode)).cancelled():
                    turn.set_result(None)
