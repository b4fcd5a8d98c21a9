from burnish.trainers.sdft import SDFTTrainer
from burnish.trainers.sdft_config import SDFTConfig

__all__ = ["SDFTConfig", "SDFTTrainer"]
