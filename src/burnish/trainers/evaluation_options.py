"""The ledger's entries for transformers' options of evaluation."""

from burnish.trainers.ledger import NON_NEGATIVE, SWITCH, Values, at_least, honoured, one_of, refused, without_effect

_INCLUDED = Values(
    lambda value: isinstance(value, list | tuple) and all(name in ("inputs", "loss") for name in value),
    'a list of "inputs", "loss" or both',
)

EVALUATION = (
    honoured("eval_strategy", one_of("no", "steps", "epoch"))
    | honoured("eval_steps eval_delay", NON_NEGATIVE.or_none())
    | honoured("eval_on_start prediction_loss_only batch_eval_metrics eval_do_concat_batches", SWITCH)
    | honoured("per_device_eval_batch_size", at_least(1))
    | honoured("include_for_metrics", _INCLUDED.or_none())
    | refused("do_predict", "Leave it out, and give the test rows to evaluate().")
    | without_effect("do_eval eval_use_gather_object eval_accumulation_steps")
    | without_effect("bf16_full_eval fp16_full_eval", "Evaluation has the precision of training.")
)
