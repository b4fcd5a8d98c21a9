from burnish.configs.distillation import GKDConfig
from burnish.trainers.distillation import GKDTrainer

__all__ = ["GKDConfig", "GKDTrainer"]
