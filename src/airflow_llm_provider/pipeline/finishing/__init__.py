"""The last step: check the whole, and say what came of it."""
