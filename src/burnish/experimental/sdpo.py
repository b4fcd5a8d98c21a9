from burnish.configs.self_distillation import SDPOConfig
from burnish.trainers.self_distillation import SDPOTrainer

__all__ = ["SDPOConfig", "SDPOTrainer"]
