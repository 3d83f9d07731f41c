"""What the files of `ensemble.weights` were trained on, as far as that can be found out."""

import json
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from analysis.io.errors import InputError
from analysis.io.run_folder import MODEL_DIR, MODEL_FILE, RUN_FILE
from members.data.base import DataInfo
from members.data.loading import Data
from members.data.preprocessing import AnyEncoder, Preprocessor
from members.ensemble import read_description
from members.models.weights import is_member_file
from orchestrator.config.schema import Config
from orchestrator.training.seen_before import SeenBefore

_ORIGIN = "the run that the starting weights come from"
_UNSEEN = "the starting weights were not trained on these examples"


def with_starting_weights(data: Data, config: Config, encode: Callable[[AnyEncoder], Data]) -> Data:
    """The data, with what those weights have seen of it in its provenance and warnings.

    Args:
        encode: Loads the same examples with another run's encoder.
    """
    folds = config.ensemble.fold_count > 1
    files = [Path(kind.weights).expanduser() for kind in config.ensemble.kinds() if kind.weights]
    for file in dict.fromkeys(files):
        run = file.resolve().parent.parent
        if (run / RUN_FILE).is_file() and (file.resolve().parent / MODEL_FILE).is_file():
            data = _from_a_run(data, file, run, folds, encode)
        elif is_member_file(file):
            # Without its run's records, a member is best taken to come from this very data.
            data = SeenBefore(_ORIGIN, None, None, {}, {}).applied_to(data, folds)
        else:
            warning = (
                f"What {file.name} was trained on is unknown. If it has seen validation or test "
                "examples, what is chosen or measured on them looks too good."
            )
            data = _assuming_unseen(replace(data, warnings=[*data.warnings, warning]))
    return data


def _from_a_run(
    data: Data, file: Path, run: Path, folds: bool, encode: Callable[[AnyEncoder], Data]
) -> Data:
    stored, seen = read_description(run / MODEL_DIR), SeenBefore.read(run, _ORIGIN)
    encoder = Preprocessor.from_json(stored["preprocessor"]).encoder
    if _scaling(encoder, DataInfo(**stored["data"])) != _scaling(
        data.preprocessor.encoder, data.info
    ):
        warning = (
            f"{file} was trained with its own run's scaling and classes, but this run fits new "
            f"ones, which those weights do not suit. To keep them, use --from {file.parent.parent} "
            "in place of ensemble.weights."
        )
        data = replace(data, warnings=[*data.warnings, warning])
    if encoder.model_dump() == data.preprocessor.encoder.model_dump():
        return seen.applied_to(data, folds)
    try:
        as_then = encode(encoder)
        same = all(np.array_equal(as_then.splits[n].rows, s.rows) for n, s in data.splits.items())
    except InputError:
        same = False
    if not same:
        return replace(seen, inputs=None).applied_to(data, folds)
    # These examples are checked, but this run's hashes cannot stand for that run's other ones.
    return _assuming_unseen(seen.applied_to(data, folds, as_then))


def _scaling(encoder: AnyEncoder, info: DataInfo) -> object:
    return json.loads(
        json.dumps([encoder.model_dump(mode="json", exclude={"identity"}), asdict(info)])
    )


def _assuming_unseen(data: Data) -> Data:
    provenance = {name: each.assuming(_UNSEEN) for name, each in data.provenance.items()}
    return replace(data, provenance=provenance)
