"""From shards to results: plan, read, render, order, dispatch, journal, commit."""
