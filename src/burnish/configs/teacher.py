"""The options that name a separate teacher model."""

from dataclasses import dataclass
from typing import Any

from burnish.configs.base import option
from burnish.configs.options import MAPPING, honoured, without_effect
from burnish.configs.reference import SHARE

BETA = "0: forward KL, which covers the teacher. 1: reverse KL, which seeks its modes. Between: Jensen-Shannon."
UNSCORED_LEDGER = without_effect("log_completions", "Only methods with rewards record their completions.")
TEACHER_LEDGER = (
    honoured("teacher_model_name_or_path teacher_model_revision")
    | honoured("teacher_model_init_kwargs", MAPPING)
    | honoured("beta", SHARE)
)


@dataclass
class TeacherOptions:
    """Goes before the config among a class's bases, so that its fields come after `output_dir`."""

    teacher_model_name_or_path: str | None = option(None, "The teacher, unless the trainer is given teacher_model.")
    teacher_model_revision: str | None = option(None, "The teacher's branch, tag or commit.")
    teacher_model_init_kwargs: dict[str, Any] | str | None = option(None, "The teacher's model_init_kwargs.")
