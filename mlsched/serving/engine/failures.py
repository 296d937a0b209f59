"""What a model has raised, in one line."""

from mlsched.errors import BadInput


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"


def cause(error: BaseException) -> str:
    """Why a model could not be loaded. A BadInput is in words for the user already."""
    return str(error) if isinstance(error, BadInput) else describe(error)
