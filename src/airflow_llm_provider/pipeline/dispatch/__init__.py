"""Requests become answers: the window, retries, restarts and blame."""
