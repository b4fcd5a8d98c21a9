"""Simple self-distillation under TRL's name."""

from burnish.algorithms.self_distillation import SSD
from burnish.configs.self_distillation import SSDConfig
from burnish.trainers.self_distillation import OwnSamplesTrainer


class SSDTrainer(OwnSamplesTrainer[SSDConfig]):
    """Fine-tunes `model` on what its initial weights write under the chosen temperature, top_k and top_p."""

    _config_class = SSDConfig

    @property
    def _teacher(self) -> str:
        return "policy" if self.args.sample_from_live_model else "teacher"

    def _algorithm(self) -> SSD:
        collect = self._collector(self._teacher)
        correct = self._stale_correction(collect) if self.args.sample_from_live_model else None
        return SSD(self._prompts, collect, self._schedule(), filter_empty=self.args.filter_empty, correct=correct)
