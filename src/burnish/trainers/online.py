"""What the trainers that sample share: prompts for data, reward functions, and a collector of episodes."""

from contextlib import AbstractContextManager, nullcontext
from itertools import zip_longest
from pathlib import Path
from typing import Any, TypeVar

from burnish.algorithms.online import GenerationSettings
from burnish.configs.loading import load_options
from burnish.configs.online import OnlineConfig
from burnish.configs.sampling import sampling_params
from burnish.data import EncodeSettings, Examples, PromptFormat, Prompts, encode_prompts
from burnish.errors import InputError
from burnish.model.hardware import choose_device, choose_dtype
from burnish.rollouts.collector import Collector
from burnish.rollouts.reward_models import RewardModel, is_reward_model
from burnish.rollouts.rewards import Rewards
from burnish.rollouts.user_functions import SampleError
from burnish.runtime.hub import pick_hub_options
from burnish.trainers.episodes import EpisodeTrainer

Config = TypeVar("Config", bound=OnlineConfig)


class OnlineTrainer(EpisodeTrainer[Config]):
    _rewards: Rewards | None = None
    _reward_models: tuple[RewardModel, ...] = ()

    def _use_rewards(self, reward_funcs: Any, processing_classes: Any, weights: list[float] | None) -> None:
        """Call this between `_use_episodes` and `_load`."""
        earned = self._environments.reward_names if self._environments else []
        if reward_funcs is None and not earned:
            raise InputError("reward_funcs is missing. Give a function that scores completions, or a list of them.")
        funcs = [] if reward_funcs is None else _listed(reward_funcs)
        tokenizers = [] if processing_classes is None else _listed(processing_classes)
        if tokenizers and len(tokenizers) != len(funcs):
            raise InputError(
                f"reward_processing_classes has {len(tokenizers)} entries for {len(funcs)} rewards. "
                "Give one for each, with None for a function or for a model's own tokenizer."
            )
        loaded = [self._reward(func, tokenizer) for func, tokenizer in zip_longest(funcs, tokenizers)]
        self._reward_models = tuple(func for func in loaded if isinstance(func, RewardModel))
        self._rewards = Rewards(loaded, weights, earned)

    def _reward(self, func: Any, tokenizer: Any) -> Any:
        if not is_reward_model(func):
            if tokenizer is not None:
                raise InputError("reward_processing_classes has a tokenizer for a function. Put None in its place.")
            return func
        options, trust_remote_code = load_options(self.args)
        # A revision or a subfolder is the policy's alone.
        hub = {key: value for key, value in pick_hub_options(options).items() if key not in ("revision", "subfolder")}
        device = choose_device("cpu" if self.args.use_cpu else None)
        dtype = choose_dtype(device, self.args.bf16)
        return RewardModel(
            func, tokenizer, device=device, dtype=dtype, trust_remote_code=trust_remote_code, hub_options=hub
        )

    @property
    def _prompts(self) -> Prompts:
        return self._split.prompts

    @property
    def _sampled_after(self) -> int:
        """Which of an example's prompts."""
        return 0

    def _while_evaluating(self) -> AbstractContextManager[Any]:
        return self._rewards.evaluating() if self._rewards else nullcontext()

    def _encode(self, effort: EncodeSettings) -> Examples:
        format = self._format()
        assert isinstance(format, PromptFormat)
        self._split.prompts = encode_prompts(self._rows, self.chat, effort, format)
        columns = list(self._prompts.columns)
        self._check_columns(columns)
        if self._environments and self._environments.tool_schemas.extends_prompts:
            columns.append("environments")
        if self._rewards:  # what a rollout_func adds is known only once it has run
            self._rewards.check(columns, complete=self._rollout_func is None)
        for model in self._reward_models:
            self._rehearse(model, (self._prompts.examples.first_with_media() or self._prompts.examples.longest())[0])
        return self._prompts.examples

    def _rehearse(self, model: RewardModel, number: int) -> None:
        """Score a made-up answer to a row, so that a model that cannot read the data fails before training."""
        row = self._prompts[self._prompts.examples.holding(number)[0]]
        try:
            model([row.prompt], ["." if isinstance(row.prompt, str) else [{"role": "assistant", "content": "."}]])
        except SampleError as error:
            raise InputError(f"The reward model {model.__name__} cannot score {row.label}. {error}") from error

    def _collector(self, weights: str = "policy") -> Collector:
        if self._rewards:
            self._rewards.trainer_state = self.state
            keeps = self.args.log_completions
            self._rewards.journal = Path(self.args.output_dir, "completions.jsonl") if keeps else None
        params = sampling_params(self.args.sampling_options(), self.chat)
        writer, sampler = self._writer(scored=self._rewards is not None), self._sampler(weights)
        if sampler.is_remote:
            splits = [self._split, *([] if self._split.held_out else self._evaluation.scheduled())]
            sampler.check_prompt_length(
                max(split.examples.longest_prompt(self._sampled_after) for split in splits), params
            )
        return Collector(self.chat, sampler, self._rewards, params, writer)

    def _schedule(self) -> GenerationSettings:
        schedule = self._training_schedule()
        if not self._split.held_out:
            return schedule
        size = self._held_out_step(schedule.batch_size * schedule.steps_per_generation)
        return schedule.single_pass(self.args.num_generations_eval or schedule.num_generations, size)

    def _training_schedule(self) -> GenerationSettings:
        args = self.args
        assert args.steps_per_generation is not None
        return GenerationSettings(
            num_generations=args.num_generations,
            batch_size=args.batch_size_over_ranks,
            accumulation_steps=args.gradient_accumulation_steps,
            steps_per_generation=args.steps_per_generation,
            num_iterations=args.num_iterations,
            shuffle=bool(args.shuffle_dataset) and args.train_sampling_strategy == "random",
            seed=args.order_seed,
            max_staleness=self._max_staleness,
        )


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
