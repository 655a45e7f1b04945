"""Tells people how a run is going and how it went: progress, the summary, a preview and the report."""
