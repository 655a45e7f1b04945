"""An eval's ``_report.html``."""
