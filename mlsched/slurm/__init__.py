"""Slurm's batch scripts as jobs."""
