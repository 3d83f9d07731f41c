"""How numbers are written, in every output."""

LOSS_NAMES = {
    "own": "loss by objective.loss",
    "cross_entropy": "cross-entropy",
    "zero_one": "error rate",
    "hamming": "Hamming loss",
    "squared": "squared loss",
    "nll": "NLL",
}


def is_rate(loss: str) -> bool:
    """Whether the loss is a fraction of decisions, which is written in percent."""
    return loss in ("zero_one", "hamming")


def number(value: float | None, signed: bool = False) -> str:
    """Four decimals near 1, and about four significant digits elsewhere."""
    if value is None:
        return "-"
    sign, size = "+" if signed and value else "", abs(value)
    if size >= 1e12 or 0 < size < 1e-4:
        return f"{value:{sign}.2e}"
    decimals = 0 if size >= 1000 else 2 if size >= 10 else 4
    return f"{value:{sign},.{decimals}f}"


def percent(value: float | None, signed: bool = False) -> str:
    return "-" if value is None else f"{value:{'+' if signed and value else ''}.2%}"


def loss_value(loss: str, value: float | None, signed: bool = False) -> str:
    return percent(value, signed) if is_rate(loss) else number(value, signed)


def loss_change(loss: str, value: float, of: float) -> str:
    """A signed change in a loss of size `of`, to as many decimals, so that a column lines up."""
    if not is_rate(loss) and 1e-2 <= of < 10 and abs(value) < 1e-4:
        return f"{value:+z.4f}"
    return loss_value(loss, value, signed=True)


def confidence(delta: float) -> str:
    return f"{100 * (1 - delta):.10g}%" if delta >= 1e-9 else f"1 - {delta:g}"
