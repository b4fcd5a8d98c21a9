from burnish.trainers.kto import KTOTrainer
from burnish.trainers.kto_config import KTOConfig

__all__ = ["KTOConfig", "KTOTrainer"]
