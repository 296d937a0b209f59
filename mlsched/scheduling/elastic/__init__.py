"""Sizing the jobs that allow a range of workers, servers or batch sizes."""
