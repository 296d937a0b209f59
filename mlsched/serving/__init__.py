"""Answering inference queries within a latency target, after DeepRecSys (Gupta et al., 2020)."""
