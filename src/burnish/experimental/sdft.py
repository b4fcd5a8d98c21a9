from burnish.configs.self_distillation import SDFTConfig
from burnish.trainers.sdft import SDFTTrainer

__all__ = ["SDFTConfig", "SDFTTrainer"]
