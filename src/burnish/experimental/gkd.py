from burnish.trainers.gkd import GKDTrainer
from burnish.trainers.gkd_config import GKDConfig

__all__ = ["GKDConfig", "GKDTrainer"]
