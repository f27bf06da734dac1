"""The error that commands report without a traceback."""


class CommandError(Exception):
    """A failure whose message names the cause and the fix."""
