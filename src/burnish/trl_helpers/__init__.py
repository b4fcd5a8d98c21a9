"""TRL's helper functions, callbacks and import paths, for scripts. Nothing else in burnish calls them."""
