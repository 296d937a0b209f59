"""Plain typed data: specs, jobs, nodes, events and plans."""
