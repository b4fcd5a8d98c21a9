"""Keeps what a reward function logs apart from burnish's own metrics, some of which steer the run."""

import re
from collections.abc import Iterable

from burnish.notices import warn_once

_OWN = re.compile(
    r"""loss | grad_norm | learning_rate | epoch | step | step_time | total_flos | runtime | groups
      | (num_)?tokens | tokens/(total|computed) | num_input_tokens_seen | tokens_saved_by_sharing
      | (train_)?(tokens|samples|steps)_per_second | train_(loss|runtime) | time/(sampling|rewards|training)
      | (best_)?reward | reward_std | frac_reward_zero_std | frac_groups_without_signal | advantages/(mean|std)
      | entropy(_coef)? | kl(_coef|_cov_penalty)? | beta | (aux|policy|critic)_loss | critic_grad_norm
      | values_(mean|clipfrac) | (cispo_clip|clip_cov)_ratio | val/contain_eos_token | sdpo/\w+_loss
      | rewards/(chosen|rejected|margins|accuracies) | (logps|logits)/(chosen|rejected)
      | completions/(clipped_ratio|(mean|min|max)_(terminated_)?length)
      | episodes/(mean_turns|ended_by_\w+) | tools/\w+_frequency
      | (clip_ratio|mask_ratio|prob_diff|vespo|sampling|objective|replay|dynamic_sampling|self_distillation)/.+""",
    re.VERBOSE,
)


def logged_as(name: str, reward_names: Iterable[str]) -> str:
    """`name`, or custom/<name> if some method logs a metric of that name."""
    of_rewards = (f"rewards/{reward}/{statistic}" for reward in reward_names for statistic in ("mean", "std"))
    if not (_OWN.fullmatch(name) or name in of_rewards):
        return name
    warn_once(f"log_metric was given {name!r}, the name of a built-in metric, so it is logged as 'custom/{name}'.")
    return f"custom/{name}"
