from burnish.configs.preference import ORPOConfig
from burnish.trainers.preference import ORPOTrainer

__all__ = ["ORPOConfig", "ORPOTrainer"]
