"""The simulator: a second driver of the core, with traces and workloads to feed it."""
