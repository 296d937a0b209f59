"""The dashboard, and the metrics for Prometheus."""
