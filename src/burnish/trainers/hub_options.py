"""The ledger's entries for transformers' options of pushing to the hub."""

from burnish.trainers.ledger import refused, without_effect

HUB = refused("push_to_hub", "Leave it out, and upload the saved folder with `hf upload`.") | without_effect(
    "hub_token hub_private_repo hub_model_id hub_strategy hub_always_push hub_revision"
)
