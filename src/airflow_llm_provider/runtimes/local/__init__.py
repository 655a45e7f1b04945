"""What runs on the engine's own machine, be that the worker or another. It needs only the standard library."""
