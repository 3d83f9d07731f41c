class InputError(ValueError):
    """The user's data or model is wrong; the message names the cause and the remedy."""
