"""What loading tells the user."""

from dataclasses import dataclass, field

import numpy as np


@dataclass
class Diagnostics:
    """One of these may be shared by all chunks of a source, which then say each thing once."""

    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    """Those of the warnings that say that a value may have been misread."""
    rows: dict[str, np.ndarray] = field(default_factory=dict)
    """For a warning about some rows only, their places in the latest chunk that had any."""
    filled: set[str] = field(default_factory=set)
    """The columns that had a value in some chunk."""
    _topics: dict[object, str] = field(default_factory=dict, repr=False)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def warn(self, text: str, rows: np.ndarray | None = None, topic: object = None) -> str:
        """Returns the warning as it stands: of those on one `topic`, only the first is kept."""
        if topic is not None:
            text = self._topics.setdefault(topic, text)
        if text not in self.warnings:
            self.warnings.append(text)
        if rows is not None:
            self.rows[text] = rows
        return text

    def doubt(self, text: str, rows: np.ndarray | None = None, topic: object = None) -> None:
        text = self.warn(text, rows, topic)
        if text not in self.doubts:
            self.doubts.append(text)

    def merge(self, other: "Diagnostics") -> None:
        """Adds the warnings of another process's chunks of the same source."""
        topics = {text: topic for topic, text in other._topics.items()}
        for text in list(other.warnings):
            tell = self.doubt if text in other.doubts else self.warn
            tell(text, topic=topics.get(text))
