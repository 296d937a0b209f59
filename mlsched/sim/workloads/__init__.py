"""Workload generators. The same seed gives the same jobs."""
