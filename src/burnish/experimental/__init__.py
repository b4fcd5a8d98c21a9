"""The paths under which TRL keeps, or once kept, these methods. `burnish` itself exports them too."""
