"""A GRPO run small enough to be killed fifty times, and for its checkpoints to be kept in the repository."""

from datasets import Dataset
from tiny import save_lettered

from burnish import GRPOConfig, GRPOTrainer


def save_smallest(folder):
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 4}
    return save_lettered(folder, num_attention_heads=2, num_key_value_heads=1, tie_word_embeddings=True, **shape)


def high_letters(completions, **_):
    return [sum(map(ord, text)) / 100 for text in completions]


def grpo(model, output_dir, *, reward=high_letters, callbacks=None, **options):
    """Each batch serves two steps, so a checkpoint at an odd step holds a partly used one."""
    defaults = {
        "max_steps": 4,
        "save_steps": 1,
        "logging_steps": 1,
        "learning_rate": 1e-2,
        "per_device_train_batch_size": 4,
        "num_generations": 2,
        "num_iterations": 2,
        "max_completion_length": 6,
        "beta": 0.04,
        "use_cpu": True,
        "bf16": False,
        "disable_tqdm": True,
    }
    rows = Dataset.from_dict({"prompt": ["one", "two", "three", "four", "five", "six"]})
    args = GRPOConfig(output_dir=str(output_dir), **(defaults | options))
    return GRPOTrainer(str(model), reward_funcs=reward, args=args, train_dataset=rows, callbacks=callbacks)
