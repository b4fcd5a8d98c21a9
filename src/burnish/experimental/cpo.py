from burnish.configs.preference import CPOConfig
from burnish.trainers.preference import CPOTrainer

__all__ = ["CPOConfig", "CPOTrainer"]
