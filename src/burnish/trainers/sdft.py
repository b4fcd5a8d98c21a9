"""Self-distillation fine-tuning under TRL's name."""

from burnish.algorithms.self_distillation import SDFT
from burnish.configs.self_distillation import SDFTConfig
from burnish.errors import InputError
from burnish.trainers.self_distillation import SelfDistillationTrainer


class SDFTTrainer(SelfDistillationTrainer[SDFTConfig]):
    """Trains `model` to answer a prompt as it does when it is also shown the row's `privileged_context`."""

    _config_class = SDFTConfig

    @property
    def _sampled_after(self) -> int:
        return 1 if self.args.generate_from_teacher else 0

    def _algorithm(self) -> SDFT:
        if self._rollout_func is not None and self.args.generate_from_teacher:
            raise InputError("rollout_func is given the student's prompts. Leave out generate_from_teacher.")
        return SDFT(
            self._self_teaching(),
            template=self.args.teacher_prompt_template,
            generate_from_teacher=self.args.generate_from_teacher,
            num_skipped=self.args.num_loss_tokens_to_skip,
        )
