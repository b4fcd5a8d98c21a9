"""The ledger's entries for transformers' options of checkpoints and of the best model."""

from burnish.trainers.ledger import NON_NEGATIVE, Values, at_least, honoured, refused, without_effect

NO_RESUME = (
    "Checkpoints hold weights only and cannot be resumed. To train on from one with a new optimizer and schedule, "
    "give its folder as the model."
)

SAVING = (
    honoured("output_dir", Values(lambda value: value != "", "the name of a folder"))
    | honoured("save_steps", NON_NEGATIVE)
    | honoured("save_total_limit", at_least(0).or_none())
    | refused("save_strategy", 'Use "steps", "epoch" or "no".', unless=lambda value: value in ("steps", "epoch", "no"))
    | refused("resume_from_checkpoint enable_jit_checkpoint load_best_model_at_end", NO_RESUME)
    | without_effect(
        """save_only_model save_on_each_node ignore_data_skip restore_callback_states_from_checkpoint
        metric_for_best_model greater_is_better"""
    )
)
