"""The one exception for input that the user can put right."""


class InputError(ValueError):
    """Bad data, settings or files. The command line prints the message alone, with no traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)
