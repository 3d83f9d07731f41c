"""What the members saw before this run began, and what that does to its held-out splits."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from analysis.io.run_folder import SEEN_INPUTS_FILE, predictions_file, read_record
from analysis.provenance import SEEN, Provenance
from analysis.sources.arrays import read_npy
from analysis.storage import read_predictions
from members.data.loading import Data

_HELD_OUT = ("validation", "test")


@dataclass(frozen=True, eq=False)
class SeenBefore:
    """The examples of an earlier run.

    Attributes:
        origin: That run, in words.
        inputs: The hashes of all that it trained or validated on, if it stored them.
        rows: Those of each of its held-out splits, which `provenance` describes.
    """

    origin: str
    fingerprint: str | None
    inputs: np.ndarray | None
    rows: dict[str, np.ndarray]
    provenance: dict[str, Provenance]

    @classmethod
    def read(cls, folder: Path, origin: str) -> Self:
        files = {name: predictions_file(folder, name) for name in _HELD_OUT}
        stored = {name: read_predictions(file) for name, file in files.items() if file.is_file()}
        seen = folder / SEEN_INPUTS_FILE
        return cls(
            origin,
            read_record(folder).get("fingerprint"),
            np.array(read_npy(seen)) if seen.is_file() else None,
            {name: np.array(each.rows) for name, each in stored.items()},
            {name: each.provenance for name, each in stored.items()},
        )

    def applied_to(self, data: Data, folds: bool, as_then: Data | None = None) -> Data:
        """The data, with what that run has seen of it in its provenance and warnings.

        Args:
            folds: Whether the training examples will validate too.
            as_then: The same examples under that run's preprocessing, where this one has its own.
        """
        then = as_then or data
        seen = None
        if self.inputs is not None and then.identities:
            seen = {name: np.isin(own, self.inputs) for name, own in then.identities.items()}
        same_data = self.fingerprint in (data.fingerprint, then.fingerprint)
        test = self._test(data, seen, same_data)
        validation, warnings = data.provenance["validation"], list(data.warnings)
        leak = self._validation_leak(data, seen, same_data, folds)
        if leak:
            validation = replace(validation, not_held_out=leak)
            remedy = "Give data.validation a file of rows that it has not seen."
            if folds:
                remedy = "With folds, all training rows validate too, so use only new rows."
            warnings.append(
                f"{leak[0].upper()}{leak[1:]} Validation then looks too good, and may choose the "
                f"wrong epoch, weights, temperature and threshold. {remedy}"
            )
        inputs = None
        if seen is not None and self.inputs is not None and data.seen_inputs is not None:
            # Hashes under another preprocessing say nothing about inputs under this one.
            added = self.inputs if as_then is None else data.identities["test"][seen["test"]]
            inputs = np.union1d(data.seen_inputs, added)
        assumed = [clause for each in self.provenance.values() for clause in each.assumes]
        provenance = data.provenance | {"validation": validation, "test": test}
        return replace(
            data,
            provenance={name: each.assuming(*assumed) for name, each in provenance.items()},
            seen_inputs=inputs,
            warnings=list(dict.fromkeys(warnings)),
        )

    def _test(self, data: Data, seen: dict[str, np.ndarray] | None, same_data: bool) -> Provenance:
        test, before = data.provenance["test"], self.provenance.get("test")
        was_held_out = before is not None and before.not_held_out is None
        if before is not None and np.array_equal(data.splits["test"].rows, self.rows["test"]):
            test = replace(test, new_classes=test.new_classes or before.new_classes)
        else:
            was_held_out = False
        if seen is None:
            if same_data and was_held_out:
                return test
            unknown = f"{self.origin} may have trained on the test examples."
            return replace(test, not_held_out=unknown)
        found = seen["test"]
        test = test.also_seen(found)
        # In that run's own test split, such inputs are chance repeats, which the analysis weighs.
        then = None if before is None or before.input_ids is None else before.input_ids == SEEN
        if was_held_out and then is not None and np.array_equal(found, then):
            return test
        if not found.any():
            return test
        reason = (
            f"{self.origin} trained or validated on {found.sum():,} of the {len(found):,} test "
            "examples. Give data.test a file of rows that it has not seen."
        )
        return replace(test, not_held_out=reason)

    def _validation_leak(
        self, data: Data, seen: dict[str, np.ndarray] | None, same_data: bool, folds: bool
    ) -> str | None:
        names = ["train", "validation"] if folds else ["validation"]
        total = sum(len(data.splits[name]) for name in names)
        if not total:
            return None
        # The size tells whether both runs have folds, whose members train on other folds' rows.
        if same_data and len(self.rows.get("validation", ())) == total:
            return self.provenance["validation"].not_held_out
        if seen is None:
            return f"{self.origin} may have trained on the validation examples."
        count = sum(np.count_nonzero(seen[name]) for name in names)
        if not count:
            return None
        return (
            f"{self.origin} trained or validated on {count:,} of the {total:,} validation examples."
        )
