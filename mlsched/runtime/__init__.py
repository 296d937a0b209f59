"""What runs inside a job.

Nodes hand a copy of this package, named `_mlsched`, to every job. So its imports are relative, and
it keeps to what Python 3.9 understands; `reporting` to 3.7, and `sitecustomize` to any.
"""
