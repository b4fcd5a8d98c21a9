from burnish.configs.preference import KTOConfig
from burnish.trainers.preference import KTOTrainer

__all__ = ["KTOConfig", "KTOTrainer"]
