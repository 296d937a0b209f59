"""Commands that submit, show and change jobs."""
