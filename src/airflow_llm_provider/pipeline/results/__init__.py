"""What a destination holds: the plan, parts, journal and manifest."""
