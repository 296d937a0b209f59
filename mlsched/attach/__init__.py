"""Joining a client to a process in its job. It needs only the standard library."""
