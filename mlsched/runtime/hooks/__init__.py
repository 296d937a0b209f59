"""Reporting, stopping, saving and resuming from inside a trainer."""
