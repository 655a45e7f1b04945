"""This package makes an eval's ``_report.html``."""
