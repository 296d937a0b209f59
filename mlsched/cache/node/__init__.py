"""A node's last-level caches: partitioning them, and profiling jobs in them."""
