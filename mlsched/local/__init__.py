"""A cluster on this machine: its home folder, settings and processes."""
