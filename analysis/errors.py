class AnalysisError(ValueError):
    """The predictions or the options are wrong; the message names the cause."""
