"""Commands that start, check and watch a cluster and its nodes."""
