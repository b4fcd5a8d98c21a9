from burnish.configs.distillation import GKDConfig
from burnish.trainers.gkd import GKDTrainer

__all__ = ["GKDConfig", "GKDTrainer"]
