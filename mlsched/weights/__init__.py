"""What a pure policy cannot do for itself: getting its weights."""

from mlsched.weights.choosing import choose, kind_of, make_policy
from mlsched.weights.files import describe, dump, load, read, shipped

__all__ = ["choose", "describe", "dump", "kind_of", "load", "make_policy", "read", "shipped"]
