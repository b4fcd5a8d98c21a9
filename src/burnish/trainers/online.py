"""What the methods that sample share: prompts for data, a collector of episodes, and vLLM servers."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from burnish.algorithms.old_logprobs import StaleCorrection
from burnish.algorithms.online import GenerationSettings, OnlineSetup
from burnish.chat import Chat
from burnish.configs.base import ReferenceOptions
from burnish.configs.sampling import sampling_params
from burnish.data import EncodeSettings, Rows
from burnish.errors import InputError
from burnish.learner import Learner
from burnish.model.load import has_adapter
from burnish.rollouts.agent import EpisodeLimits
from burnish.rollouts.collector import Collector
from burnish.rollouts.rollouts import Rollouts, RolloutSettings
from burnish.sampling import SamplingParams, VLLMSampler
from burnish.sampling.vllm.sampler import NO_MEDIA
from burnish.trainers.loading import load_reference
from burnish.trainers.method import Config, Method, Models
from burnish.training.split import EvaluationSets, Split


def make_rollouts(trainer: Any, args: Any, tools: Any, environment_factory: Any, rollout_func: Any) -> Rollouts:
    """Build a trainer's `Rollouts` from its arguments. `trainer` is only handed to `rollout_func`."""
    timeout = args.environment_timeout
    return Rollouts(
        tools, environment_factory, rollout_func, trainer=trainer, environment_timeout=timeout, seed=args.seed
    )


class OnlineMethod(Method[Config]):
    """A method that trains on samples. Its config has the options of sampling, episodes and vLLM."""

    @property
    def sampled_prompt(self) -> int:
        """Which of an example's prompts the samples follow."""
        return 0

    @property
    def num_server_logprobs(self) -> int:
        """How many tokens' logprobs the loss needs from a vLLM server at each position, if not only the sampled one."""
        return 0

    def prepare(self, rows: Rows, chat: Chat, settings: EncodeSettings) -> Split:
        format: Any = self.args.make_format(self.context_length)
        prompts = self.rollouts.prompts(rows, chat, format, settings)
        return self._checked_for_servers(Split(rows, chat, format, settings, prompts.examples, prompts))

    def load(self, learner: Learner, split: Split) -> Models:
        beta_weighs_reference = isinstance(self.args, ReferenceOptions)
        if beta_weighs_reference and self.args.beta:
            load_reference(learner, self.args)
        return Models(learner)

    def default_rows(self) -> Any:
        if (row := self.rollouts.empty_row()) is None:
            return super().default_rows()
        if self.args.max_steps < 0:
            raise InputError("Without train_dataset there are no epochs to count. Set max_steps.")
        return [row] * self.args.rows_for_steps(1)

    def connected(self, models: Models) -> AbstractContextManager[None]:
        return self.rollouts.using_servers(lambda: self._servers(models.learner))

    def before_run(self, split: Split, held_out: EvaluationSets, models: Models) -> None:
        """Servers are checked once, so they must know the longest prompt of the evaluations too."""
        if self.rollouts.servers and self.args.evaluates_in_training:
            longest = max(each.examples.longest_prompt(self.sampled_prompt) for each in (split, *held_out.all()))
            self.rollouts.servers.check_prompt_length(longest, self.sampling_params(split.chat, models.learner))

    def sampling_params(self, chat: Chat, learner: Learner) -> SamplingParams:
        return sampling_params(self.args.sampling_options(), chat)

    def collector(self, split: Split, learner: Learner, weights: str = "policy") -> Collector:
        """What samples episodes of these rows from the weights of that name, and scores them."""
        args, rollouts = self.args, self.rollouts
        if rollouts.rewards:
            path = Path(args.output_dir, "completions.jsonl")
            rollouts.rewards.completions_path = path if args.log_completions else None
        settings = RolloutSettings(
            params=self.sampling_params(split.chat, learner),
            limits=EpisodeLimits.of(args),
            seed=args.seed,
            in_lockstep=bool(args.full_determinism),
        )
        policy = learner.policy_of(weights)
        collect = rollouts.collector(split.chat, policy, settings, weights=weights, held_out=split.held_out)
        if collect.sampler.is_remote:
            collect.sampler.check_prompt_length(split.examples.longest_prompt(self.sampled_prompt), settings.params)
        return collect

    def setup(self, split: Split, learner: Learner, weights: str = "policy") -> OnlineSetup:
        """How an `Online` algorithm samples these rows from the weights of that name."""
        collect = self.collector(split, learner, weights)
        generation = self._training_generation(self.max_staleness(split))
        if split.held_out:
            size = self._held_out_step_size(split, generation.batch_size * generation.steps_per_generation)
            generation = generation.single_pass(self.args.num_generations_eval or generation.num_generations, size)
        correct = self.stale_correction(split, learner, collect) if weights == "policy" else None  # no others age
        return OnlineSetup(split.prompts, learner, collect, generation, correct)

    def max_staleness(self, split: Split) -> int:
        return 0 if split.held_out else self.args.max_staleness

    def stale_correction(self, split: Split, learner: Learner, collect: Collector) -> StaleCorrection | None:
        """The correction for what `collect` samples ahead of training, in a loss that has no ratio of its own."""
        return StaleCorrection(learner, collect.params.temperature) if self.max_staleness(split) else None

    def _training_generation(self, max_staleness: int) -> GenerationSettings:
        args = self.args
        return GenerationSettings(
            num_generations=args.num_generations,
            batch_size=args.batch_size_over_ranks,
            accumulation_steps=args.gradient_accumulation_steps,
            steps_per_generation=args.steps_per_generation,
            num_iterations=args.num_iterations,
            shuffle=bool(args.shuffle_dataset) and args.shuffles_epochs,
            seed=args.order_seed,
            max_staleness=max_staleness,
        )

    def _checked_for_servers(self, split: Split) -> Split:
        if self.args.uses_vllm_servers and (found := split.examples.first_with_media()):
            raise InputError(f"There is an image or a video in {split.rows.label(found[0])}, and {NO_MEDIA}")
        return split

    def _servers(self, learner: Learner) -> VLLMSampler | None:
        """The sampler on the vLLM servers, if the options name any. It connects at its first use."""
        args = self.args
        if not args.uses_vllm_servers:
            return None
        if self.rollouts.rollout_func and has_adapter(learner.model) and args.vllm_weight_transfer == "folder":
            raise InputError(
                "rollout_func cannot know the adapter's name on the vLLM servers, which changes at every step, so it "
                'would sample from the base model. Set vllm_weight_transfer="merged".'
            )
        return VLLMSampler(
            learner,
            args.vllm_addresses,
            weights_dir=args.vllm_weights_dir or Path(args.output_dir),
            weight_transfer=args.vllm_weight_transfer,
            timeout=args.vllm_server_timeout,
            top_logprobs=self.num_server_logprobs,
        )
