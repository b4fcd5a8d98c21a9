"""The ledger's entries for transformers' options of checkpoints and of the best model."""

from burnish.trainers.ledger import NON_NEGATIVE, SWITCH, Values, at_least, honoured, one_of, without_effect

SAVING = (
    honoured("output_dir", Values(lambda value: value != "", "the name of a folder"))
    | honoured("save_steps", NON_NEGATIVE)
    | honoured("save_total_limit", at_least(0).or_none())
    | honoured("save_strategy", one_of("no", "steps", "epoch", "best"))
    | honoured("save_only_model load_best_model_at_end restore_callback_states_from_checkpoint", SWITCH)
    | honoured("greater_is_better", SWITCH)
    | honoured("metric_for_best_model", Values(lambda value: isinstance(value, str), "a metric's name").or_none())
    | honoured("resume_from_checkpoint")
    # SIGTERM always saves, and a resumed run always goes straight to its place in the data.
    | without_effect("enable_jit_checkpoint ignore_data_skip save_on_each_node")
)
