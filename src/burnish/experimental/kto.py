from burnish.configs.preference import KTOConfig
from burnish.trainers.kto import KTOTrainer

__all__ = ["KTOConfig", "KTOTrainer"]
