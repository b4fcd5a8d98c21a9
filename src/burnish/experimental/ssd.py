from burnish.trainers.ssd import SSDTrainer
from burnish.trainers.ssd_config import SSDConfig

__all__ = ["SSDConfig", "SSDTrainer"]
