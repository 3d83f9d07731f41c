class InputError(ValueError):
    """The user's data, model or options are wrong; the message names the cause and the remedy."""
