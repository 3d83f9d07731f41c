class InputError(ValueError):
    """The user's data, model or options are wrong; the message names the cause and the remedy."""


class TableError(InputError):
    """A fault in a table that a key of the config may also fix, as `hint` says.

    Only training has those keys, so only it shows the hint.
    """

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.hint = hint
