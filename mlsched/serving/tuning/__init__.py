"""Putting a service under load, live or simulated, and finding its best setting."""
