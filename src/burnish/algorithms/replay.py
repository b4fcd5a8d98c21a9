"""A replay buffer: groups that teach nothing give their place to informative ones from earlier."""

from dataclasses import dataclass, field

import numpy as np

from burnish.algorithms.groups import Group
from burnish.objectives.advantages import deviation
from burnish.sequence import Sequence


@dataclass
class ReplayBuffer:
    """A stored sequence keeps all its columns, so it is still judged against the policy that sampled it."""

    size: int  # groups
    stored: list[tuple[float, list[Sequence]]] = field(default_factory=list)  # with their priorities, oldest first

    def swap(
        self, groups: list[Group], credited: list[list[Sequence]], random: np.random.Generator
    ) -> tuple[list[list[Sequence]], dict[str, float]]:
        """`credited`, the sequences of `groups` with their advantages, after the swap; and metrics."""
        for group, sequences in zip(groups, credited, strict=True):
            if not group.flat:
                magnitude = sum(float(np.abs(sequence.columns["advantages"]).mean()) for sequence in sequences)
                self._offer(float(deviation(group.rewards)) * magnitude, sequences)
        places = [place for place, group in enumerate(groups) if group.flat and self.stored]
        swapped = list(credited)
        if places:
            priorities = np.array([priority for priority, _ in self.stored])
            repeat = len(places) > len(priorities)
            drawn = random.choice(len(priorities), len(places), replace=repeat, p=priorities / priorities.sum())
            for place, index in zip(places, drawn, strict=True):
                swapped[place] = self.stored[index][1]
        return swapped, {"replay/frac_replaced": len(places) / len(groups), "replay/size": len(self.stored)}

    def _offer(self, priority: float, sequences: list[Sequence]) -> None:
        if len(self.stored) == self.size:
            lowest = min(range(self.size), key=lambda index: self.stored[index][0])
            if priority <= self.stored[lowest][0]:
                return
            del self.stored[lowest]
        if priority > 0:
            self.stored.append((priority, sequences))
