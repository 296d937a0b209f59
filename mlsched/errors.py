"""Errors that a user can act on. Each knows the exit status that the command line gives it."""


class MlschedError(Exception):
    """An operation or a check failed."""

    exit_status = 1


class BadInput(MlschedError, ValueError):
    """An option, file or setting is wrong. Nothing was changed."""

    exit_status = 2


class UnknownJob(BadInput, LookupError):
    """No job has that id."""


class NotAllowed(BadInput):
    """The credential's role does not allow it."""


class Unreachable(MlschedError, ConnectionError):
    """The cluster did not answer."""

    exit_status = 3


class Refused(Unreachable):
    """Redis answered, and will not do it."""
