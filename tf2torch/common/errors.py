"""Errors that a user can act on. Each message names the cause and the fix."""


class Tf2TorchError(Exception):
    """The work could not be run."""

    exit_status = 2


class SourceError(Tf2TorchError):
    """The source is missing, ambiguous, damaged or not a weights file."""


class NothingToRun(Tf2TorchError):
    """The source holds weights, but no model that TensorFlow could run."""


class CheckError(Tf2TorchError):
    """A check on the values failed, such as a cast that would overflow."""

    exit_status = 1


class MappingError(Tf2TorchError):
    """The mapping is malformed, or does not fit the source or the model."""

    def __init__(self, message: str, *, malformed: bool = True) -> None:
        super().__init__(message)
        self.exit_status = 2 if malformed else 1


class UnknownPathError(SourceError, KeyError):
    """No tensor has this path."""

    __str__ = Exception.__str__  # KeyError would quote the whole message


class NoFeedError(Tf2TorchError):
    """The torch model does not run on the source's inputs."""


class UnknownOutputError(Tf2TorchError):
    """A graph names no outputs, and none can be told from its losses and summaries."""
