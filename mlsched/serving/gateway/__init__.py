"""The process of a service that speaks HTTP, queues queries and keeps its engines running."""
