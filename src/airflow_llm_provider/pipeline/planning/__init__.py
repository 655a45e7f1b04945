"""The first step: the cheap checks, and a plan that keeps what is still right."""
