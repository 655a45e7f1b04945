"""The ``Docker`` runtime."""
