"""The processes of a service that run its model."""
