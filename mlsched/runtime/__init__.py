"""What a job imports."""
