from burnish.trainers.distillation import DistillationTrainer
from burnish.trainers.distillation_config import DistillationConfig

__all__ = ["DistillationConfig", "DistillationTrainer"]
