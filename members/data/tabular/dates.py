"""Date columns, which become days since 1970."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_TIME = r"(,?[ T]\d{1,2}:\d\d.*)?$"
_YEAR_FIRST = r"^\d{4}[-/.]\d\d?[-/.]\d\d?" + _TIME
_YEAR_LAST = r"^(?P<a>\d\d?)(?P<mark>[-/.])(?P<b>\d\d?)[-/.](?:\d{4}|\d\d)"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_NAMED = rf"^(\d\d?[- ]{_MONTH}[- ]|{_MONTH} \d\d?,? )(\d{{4}}|\d\d)" + _TIME
_ANY = f"{_YEAR_FIRST}|{_YEAR_LAST}{_TIME}|{_NAMED}"


def mostly_dates(text: pa.Array) -> bool:
    return (pc.mean(pc.match_substring_regex(text, _ANY)).as_py() or 0) >= 0.9


def day_comes_first(text: pa.Array) -> bool | None:
    """Whether 01/02/2024 is in February, judged by the whole column. None if it cannot tell."""
    found = pc.extract_regex(text, _YEAR_LAST).drop_null()
    if len(found) == 0:
        return False
    first, second = (pc.max(found.field(part).cast(pa.int64())).as_py() for part in "ab")
    if (first > 12) != (second > 12):
        return first > 12
    return True if first <= 12 and found.field("mark")[0].as_py() == "." else None


def days(column: pa.Array, day_first: bool) -> np.ndarray:
    """float64 days since 1970 in UTC, NaN where a cell is not a date."""
    import pandas as pd

    if pa.types.is_temporal(column.type):
        moments = pd.to_datetime(column.to_pandas(), utc=True, errors="coerce")
    else:
        text = pc.if_else(pc.match_substring_regex(column, _ANY), column, None).to_pandas()
        # dayfirst would also turn 2024-01-02 into February, so it is kept from such cells.
        turned = text.str.match(r"\d\d?[-/.]", na=False) & day_first
        moments = pd.to_datetime(text.where(~turned), format="mixed", utc=True, errors="coerce")
        if turned.any():
            moments = moments.astype("datetime64[us, UTC]")
            moments[turned] = pd.to_datetime(
                text[turned], format="mixed", dayfirst=True, utc=True, errors="coerce"
            )
    elapsed = (moments - pd.Timestamp(0, unit="s", tz="UTC")) / pd.Timedelta(days=1)
    return elapsed.to_numpy(dtype=np.float64, na_value=np.nan)
