from burnish.configs.distillation import DistillationConfig
from burnish.trainers.distillation import DistillationTrainer

__all__ = ["DistillationConfig", "DistillationTrainer"]
