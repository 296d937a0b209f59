"""Every operation on a cluster. `Client`, the commands, the dashboard and extensions all use it."""
