"""What the learned policies see, and the networks that choose for them. It needs NumPy."""

#: Changes whenever a feature does, which makes all earlier weights useless.
FEATURE_VERSION = 1
