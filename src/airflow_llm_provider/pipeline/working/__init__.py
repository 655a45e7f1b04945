"""The second step: one worker sends its share of the parts through the engine."""
