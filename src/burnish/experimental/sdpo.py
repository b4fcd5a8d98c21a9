from burnish.trainers.sdpo import SDPOTrainer
from burnish.trainers.sdpo_config import SDPOConfig

__all__ = ["SDPOConfig", "SDPOTrainer"]
