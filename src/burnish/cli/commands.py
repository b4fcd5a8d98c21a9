"""The table of commands. A training method is one entry."""

from dataclasses import replace

from burnish.cli.inspect import Inspect
from burnish.cli.method import Method
from burnish.cli.reward_arguments import RewardArguments

METHODS = {
    "sft": Method(
        summary="Fine-tune a model on conversations, prompts with completions, or plain text.",
        trainer="burnish:SFTTrainer",
        config="burnish:SFTConfig",
        highlights=(
            "max_length",
            "assistant_only_loss",
            "completion_only_loss",
            "dataset_text_field",
            "chat_template_path",
        ),
    ),
    "dpo": Method(
        summary="Teach a model to prefer chosen completions to rejected ones.",
        trainer="burnish:DPOTrainer",
        config="burnish:DPOConfig",
        highlights=("beta", "max_length"),
        sides=("chosen", "rejected"),
    ),
    "grpo": Method(
        summary="Improve a model on prompts by sampling answers and rewarding the better ones.",
        trainer="burnish:GRPOTrainer",
        config="burnish:GRPOConfig",
        extras=(RewardArguments,),
        highlights=("reward_weights", "num_generations", "max_completion_length", "temperature", "beta", "loss_type"),
    ),
}

# KTO's data can be inspected, though no command trains on it.
_KTO = replace(METHODS["dpo"], config="burnish.trainers.unpaired_config:UnpairedConfig", sides=())

COMMANDS: dict[str, Method | Inspect] = {**METHODS, "inspect": Inspect(METHODS | {"kto": _KTO})}
