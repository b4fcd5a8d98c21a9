from burnish.configs.self_distillation import SSDConfig
from burnish.trainers.ssd import SSDTrainer

__all__ = ["SSDConfig", "SSDTrainer"]
