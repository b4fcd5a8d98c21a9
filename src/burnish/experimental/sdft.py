from burnish.configs.self_distillation import SDFTConfig
from burnish.trainers.self_distillation import SDFTTrainer

__all__ = ["SDFTConfig", "SDFTTrainer"]
