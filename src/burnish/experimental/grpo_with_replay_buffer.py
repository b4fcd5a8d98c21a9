from burnish.configs.grpo_variants import GRPOWithReplayBufferConfig
from burnish.trainers.grpo_variants import GRPOWithReplayBufferTrainer

__all__ = ["GRPOWithReplayBufferConfig", "GRPOWithReplayBufferTrainer"]
