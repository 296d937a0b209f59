"""The recipe for the networks behind the stop rules: `python -m mlsched.learn.forecasts`."""
