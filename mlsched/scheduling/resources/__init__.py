"""What is allocated on each node, and where a job fits."""
