"""Errors for users. Each message says what was found, what was expected and what to do."""


class FedctError(Exception):
    """The job failed."""

    exit_code = 1


class InputError(FedctError):
    """Wrong usage or unusable input."""

    exit_code = 2
