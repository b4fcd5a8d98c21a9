"""The paths under which TRL keeps, or once kept, these methods. They are rows of `burnish.trl_helpers.paths`."""
