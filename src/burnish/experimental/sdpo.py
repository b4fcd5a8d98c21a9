from burnish.configs.self_distillation import SDPOConfig
from burnish.trainers.sdpo import SDPOTrainer

__all__ = ["SDPOConfig", "SDPOTrainer"]
