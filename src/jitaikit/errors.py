"""The exception for errors that users can correct."""


class InputError(ValueError):
    """An invalid argument, setting, file or request.

    The message names the cause and the remedy. The command line prints it and exits with status 2.
    """
