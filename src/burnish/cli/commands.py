"""The table of commands. A training method is one entry."""

from burnish.cli.method import Method
from burnish.cli.reward_arguments import RewardArguments

COMMANDS = {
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
    ),
    "grpo": Method(
        summary="Improve a model on prompts by sampling answers and rewarding the better ones.",
        trainer="burnish:GRPOTrainer",
        config="burnish:GRPOConfig",
        extras=(RewardArguments,),
        highlights=("reward_weights", "num_generations", "max_completion_length", "temperature", "beta", "loss_type"),
    ),
}
