import pytest
from tiny import INST, save_tiny

import burnish

TEXTS = [{"text": " ".join(["one two three"] * (1 + row % 3)) + f" {row}"} for row in range(6)]
PROMPTS = [{"prompt": f"{row} + {row} =", "answer": str(2 * row)} for row in range(4)]


def spread(completion_ids, **kwargs):
    return [float(ids[0] % 7) for ids in completion_ids]


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"), INST)


@pytest.fixture
def quiet(tmp_path):
    """Options for a short run in fp32, which mean the same to TRL."""
    return {
        "output_dir": str(tmp_path / "out"),
        "use_cpu": True,
        "bf16": False,
        "activation_checkpointing": False,
        "per_device_train_batch_size": 2,
        "learning_rate": 1e-3,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
    }


@pytest.fixture
def sft(folder, quiet):
    """Builds an SFT trainer from `library`; `given` holds arguments for the constructor."""

    def build(given=None, library=burnish, **options):
        given = {"model": folder, "train_dataset": _dataset(TEXTS, library)} | (given or {})
        return library.SFTTrainer(args=library.SFTConfig(**quiet | options), **given)

    return build


@pytest.fixture
def grpo(folder, quiet):
    def build(given=None, library=burnish, **options):
        given = {"model": folder, "reward_funcs": spread, "train_dataset": _dataset(PROMPTS, library)} | (given or {})
        options = quiet | {"num_generations": 2, "max_completion_length": 3, "max_steps": 2} | options
        return library.GRPOTrainer(args=library.GRPOConfig(**options), **given)

    return build


def _dataset(rows, library):
    if library is burnish:
        return rows
    from datasets import Dataset

    return Dataset.from_list(rows)
