"""The simulator, which drives the real scheduling code with traces and generated workloads."""
