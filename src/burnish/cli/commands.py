"""The table of commands. A training method is one entry."""

import pkgutil
from dataclasses import dataclass
from functools import partial

from burnish.cli.method import TrainingCommand
from burnish.cli.parser import Setting, split_known
from burnish.cli.user_code import AgentArguments, RewardArguments


@dataclass(frozen=True)
class Tool:
    """A command that does not train."""

    summary: str
    main: str  # "module:function", called with the name, the summary and the words

    def run(self, name: str, words: list[str]) -> int | None:
        status: int | None = pkgutil.resolve_name(self.main)(name, self.summary, words)
        return status


_with_sampling = partial(TrainingCommand, extras=(AgentArguments,))
_with_rewards = partial(TrainingCommand, extras=(RewardArguments, AgentArguments))

METHODS = {
    "sft": TrainingCommand(
        summary="Fine-tune a model on conversations, prompts with completions, or plain text.",
        trainer="burnish:SFTTrainer",
        highlights=(
            "max_length",
            "assistant_only_loss",
            "completion_only_loss",
            "dataset_text_field",
            "chat_template_path",
        ),
    ),
    "dpo": TrainingCommand(
        summary="Teach a model to prefer chosen completions to rejected ones.",
        trainer="burnish:DPOTrainer",
        highlights=("beta", "max_length"),
        sides=("chosen", "rejected"),
    ),
    "grpo": _with_rewards(
        summary="Improve a model on prompts by sampling answers and rewarding the better ones.",
        trainer="burnish:GRPOTrainer",
        highlights=("reward_weights", "num_generations", "max_completion_length", "temperature", "beta", "loss_type"),
    ),
    "kto": TrainingCommand(
        summary="Teach a model from completions that are each labelled good or bad.",
        trainer="burnish:KTOTrainer",
        highlights=("beta", "desirable_weight", "undesirable_weight", "max_length"),
    ),
    "orpo": TrainingCommand(
        summary="Fine-tune on chosen completions and raise their odds, with no reference.",
        trainer="burnish:ORPOTrainer",
        highlights=("beta", "max_length"),
        sides=("chosen", "rejected"),
    ),
    "cpo": TrainingCommand(
        summary="Like dpo, with no reference model. SimPO is one of its losses.",
        trainer="burnish:CPOTrainer",
        highlights=("loss_type", "beta", "cpo_alpha", "simpo_gamma", "max_length"),
        sides=("chosen", "rejected"),
    ),
    "reward": TrainingCommand(
        summary="Train a reward model to score chosen completions above rejected ones.",
        trainer="burnish:RewardTrainer",
        sides=("chosen", "rejected"),
        highlights=("center_rewards_coefficient", "max_length"),
    ),
    "rloo": _with_rewards(
        summary="Like grpo, with each answer judged against the others of its group.",
        trainer="burnish:RLOOTrainer",
        highlights=("num_generations", "max_completion_length", "beta"),
    ),
    "dppo": _with_rewards(
        summary="Like grpo, with a trust region on probabilities in place of clipping.",
        trainer="burnish:DPPOTrainer",
        highlights=("num_generations", "max_completion_length", "divergence_type", "epsilon", "epsilon_high"),
    ),
    "gfpo": _with_rewards(
        summary="Like grpo, training on the best few answers of each group.",
        trainer="burnish:GFPOTrainer",
        highlights=("num_generations", "max_completion_length", "num_remains_in_group", "group_filter"),
    ),
    "grpo_with_replay_buffer": _with_rewards(
        summary="Like grpo, replacing groups that teach nothing with earlier ones.",
        trainer="burnish:GRPOWithReplayBufferTrainer",
        highlights=("num_generations", "max_completion_length", "replay_buffer_size"),
    ),
    "async_grpo": _with_rewards(
        summary="Like grpo, with vLLM servers sampling ahead of training.",
        trainer="burnish:AsyncGRPOTrainer",
        highlights=("vllm_server_base_url", "max_staleness", "num_generations", "max_completion_length"),
    ),
    "online_dpo": _with_rewards(
        summary="Sample two answers to each prompt, and prefer the one with more reward.",
        trainer="burnish:OnlineDPOTrainer",
        highlights=("beta", "max_new_tokens", "missing_eos_penalty"),
    ),
    "ppo": _with_rewards(
        summary="Improve a model on rewards, with a critic that values each token.",
        trainer="burnish:PPOTrainer",
        highlights=("kl_coef", "num_ppo_epochs", "response_length"),
    ),
    "distillation": _with_sampling(
        summary="Match a teacher model on answers that the student samples.",
        trainer="burnish:DistillationTrainer",
        highlights=("teacher_model_name_or_path", "beta", "max_completion_length"),
    ),
    "gkd": _with_sampling(
        summary="Match a teacher model on a mix of sampled answers and given ones.",
        trainer="burnish:GKDTrainer",
        highlights=("teacher_model_name_or_path", "lmbda", "beta", "seq_kd"),
    ),
    "sdft": _with_sampling(
        summary="Match what the model itself says when shown a demonstration.",
        trainer="burnish:SDFTTrainer",
        highlights=("num_generations", "max_completion_length", "distillation_mode", "teacher_model_kind"),
    ),
    "sdpo": _with_rewards(
        summary="Match what the model itself says when shown a success or feedback.",
        trainer="burnish:SDPOTrainer",
        highlights=("num_generations", "max_completion_length", "distillation_weight", "success_reward_threshold"),
    ),
    "ssd": _with_sampling(
        summary="Fine-tune a model on its own samples, unverified.",
        trainer="burnish:SSDTrainer",
        highlights=("temperature", "top_k", "top_p", "max_completion_length"),
    ),
}

COMMANDS: dict[str, TrainingCommand | Tool] = {
    **METHODS,
    "inspect": Tool(
        "Show which tokens a method would train on, without loading the weights.", "burnish.cli.inspect:run"
    ),
    "eval": Tool("Score a model beside its base: held-out loss, or reward and pass@k.", "burnish.cli.evaluate:run"),
    "chat": Tool("Talk to a model or an adapter in the terminal.", "burnish.cli.chat:run"),
    "merge": Tool("Fold an adapter into its base, and save the result as one model.", "burnish.cli.merge:run"),
    "report": Tool("Write one offline page on runs: curves, samples, time and warnings.", "burnish.cli.report:run"),
    "serve": Tool("Let programs for the Tinker SDK train and sample here.", "burnish.cli.serve:run"),
}


def training_settings(settings: list[Setting]) -> list[Setting]:
    """Return the settings that some training method takes. It imports no more configs than it needs."""
    found: list[Setting] = []
    for method in METHODS.values():
        if settings:
            taken, settings = split_known(method.classes(), settings)
            found += taken
    return found
