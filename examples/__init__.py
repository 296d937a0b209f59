"""Small real training scripts, also run by `mlsched demo`."""
