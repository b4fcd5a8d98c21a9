"""The routes and wire types of the Tinker protocol. No other package imports the Tinker SDK."""
