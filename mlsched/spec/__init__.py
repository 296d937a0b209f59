"""Text in, a checked `JobSpec` out: options, job files, arrays and sweeps."""
