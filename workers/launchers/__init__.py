"""What runs in each task of a job with `--launcher`. It needs only the standard library."""
