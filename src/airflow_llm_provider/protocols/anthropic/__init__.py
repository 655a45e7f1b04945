"""Anthropic's Messages API. Bodies are made, and replies are read, without a connection."""
