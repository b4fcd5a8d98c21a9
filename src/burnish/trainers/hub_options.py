"""The ledger's entries for transformers' options of pushing to the hub."""

from burnish.trainers.ledger import SWITCH, Values, honoured, one_of

_NAME = Values(lambda value: isinstance(value, str) and bool(value.strip()), "a name").or_none()

HUB = (
    honoured("push_to_hub hub_always_push hub_private_repo", SWITCH)
    | honoured("hub_model_id hub_revision", _NAME)
    | honoured("hub_strategy", one_of("end", "every_save", "checkpoint", "all_checkpoints"))
    | honoured("hub_token")  # with no values, since a complaint would quote it
)
