"""Any HTTP server as a service: a proxy at a stable URL, and a job for each replica."""
