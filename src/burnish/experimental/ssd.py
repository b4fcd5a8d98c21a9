from burnish.configs.self_distillation import SSDConfig
from burnish.trainers.self_distillation import SSDTrainer

__all__ = ["SSDConfig", "SSDTrainer"]
