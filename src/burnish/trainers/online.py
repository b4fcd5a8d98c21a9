"""What the trainers that sample share: prompts for data, reward functions, and a collector of episodes."""

from typing import Any, TypeVar

from burnish.algorithms.online import Schedule
from burnish.data import Effort, Examples, encode_prompts
from burnish.errors import InputError
from burnish.rollouts.episodes import Collector
from burnish.rollouts.rewards import Rewards
from burnish.sampling import SamplingParams
from burnish.trainers.base import BaseTrainer
from burnish.trainers.online_config import OnlineConfig
from burnish.trainers.unserved import refuse_arguments

Config = TypeVar("Config", bound=OnlineConfig)


class OnlineTrainer(BaseTrainer[Config]):
    _rewards: Rewards | None = None

    def _use_rewards(self, reward_funcs: Any, processing_classes: Any, weights: list[float] | None) -> None:
        """Call this between `_configure` and `_load`."""
        refuse_arguments({"reward_processing_classes": processing_classes})
        if reward_funcs is None:
            raise InputError("reward_funcs is missing. Give a function that scores completions, or a list of them.")
        self._rewards = Rewards(reward_funcs, weights)

    def _encode(self, effort: Effort) -> Examples:
        self._prompts = encode_prompts(self._rows, self.chat, effort)
        if self._rewards:
            self._rewards.check(self._prompts.columns)
        return self._prompts.examples

    def _collector(self, weights: str = "policy") -> Collector:
        if self._rewards:
            self._rewards.trainer_state = self.state
        params = SamplingParams(**self.args._sampling(), stop_tokens=self.chat.stop_tokens)
        return Collector(self.chat, self._sampler(weights), self._rewards, params)

    def _schedule(self) -> Schedule:
        args = self.args
        assert args.steps_per_generation is not None
        return Schedule(
            num_generations=args.num_generations,
            batch_size=args.per_device_train_batch_size,
            accumulation_steps=args.gradient_accumulation_steps,
            steps_per_generation=args.steps_per_generation,
            num_iterations=args.num_iterations,
            shuffle=bool(args.shuffle_dataset) and args.train_sampling_strategy == "random",
            seed=args._order_seed,
        )
