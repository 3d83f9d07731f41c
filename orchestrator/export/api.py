"""`ensemblage.export`: builds the graph, checks it against `predict`, and only then keeps it."""

import importlib.util
import json
import os
import tempfile
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from analysis.io.errors import InputError
from analysis.io.onnx_graph import Graph
from analysis.io.redaction import redact
from analysis.io.text import listed, quoted
from analysis.predictor import Predictor
from orchestrator.errors import RunError
from orchestrator.export import outputs
from orchestrator.export.inputs import ExportedInputs, export_inputs
from orchestrator.export.members import export_members
from orchestrator.predict import Ensemble, load
from orchestrator.predict.model import Models

_PACKAGES = ("onnx", "onnxruntime", "onnxscript", "onnxmltools")
# Of a probability, or relative to a target's standard deviation.
_TOLERANCE = 1e-4
# Rounding may break a tie the other way, in a class, a set or a vote.
_MOST_TIES = 0.01
# Protobuf holds at most 2 GiB.
_LARGEST_FILE = 1_900_000_000


@dataclass(frozen=True)
class Exported:
    """The `files`, the model first, and its largest `difference` from `predict`."""

    files: list[Path]
    difference: float
    checked_rows: int

    def __fspath__(self) -> str:
        return str(self.files[0])


def export(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    predictor: str | Predictor | None = None,
    *,
    coverage: float | None = None,
    per: str | None = None,
    models: Models = (),
    tracking_uri: str | None = None,
    trust_code: bool = True,
) -> Exported:
    """Writes a run as one ONNX file, with its preprocessing, predictor and intervals or sets.

    Args:
        source: A run, as for `load`. The last three arguments are those of `load` too.
        out: The file. Large weights go to OUT.data, and a text model's tokenizer beside it.
        predictor, coverage, per: As for `predict`, but `per` can only be "class".

    Raises:
        ValueError: The run cannot be exported; the message names the cause.
        RuntimeError: The file does not give what `predict` gives. Nothing is kept.
    """
    missing = [name for name in _PACKAGES if importlib.util.find_spec(name) is None]
    if missing:
        raise InputError(f"Export needs {listed(missing)}: pip install 'ensemblage[onnx]'")
    file = Path(out).expanduser()
    if "://" in os.fspath(out) or file.is_dir() or file.suffix.lower() != ".onnx":
        raise InputError(f"--out must be a local file that ends in .onnx, not {redact(str(out))}.")
    ensemble = load(source, models=models, tracking_uri=tracking_uri, trust_code=trust_code)
    chosen = ensemble.run_analysis.predictor(predictor)
    if coverage is not None:
        ensemble.calibration.check(coverage, None)
    quantiles = None if per is None else _class_quantiles(ensemble, per, coverage)
    graph = Graph()
    inputs = export_inputs(graph, ensemble.trained.preprocessor)
    members = _add_ensemble(graph, ensemble, inputs, chosen, coverage, quantiles)
    name = ensemble.run_analysis.default_name if predictor is None else predictor
    metadata = inputs.metadata | {
        "task": ensemble.task,
        "classes" if ensemble.has_classes else "targets": ensemble.names,
        "members": members,
        "predictor": name if isinstance(name, str) else name.to_dict(),
        "coverage": coverage,
        "per": per,
        "run": redact(os.fspath(source)),
    }
    texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in metadata.items() if v}
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=".export-", dir=file.parent)
    except OSError as error:
        raise InputError(f"Cannot write {file}: {error.strerror}.") from None
    with scratch:
        written = _write(graph.to_model(texts), Path(scratch.name, file.name), inputs.tokenizer)
        difference = _compare(written[0], ensemble, inputs, chosen, coverage, per)
        kept = [each.replace(file.with_name(each.name)) for each in reversed(written)]
    return Exported(kept[::-1], difference, len(next(iter(inputs.feed.values()))))


def _class_quantiles(ensemble: Ensemble, per: str, coverage: float | None) -> np.ndarray:
    groups = ensemble.calibration.per(per, coverage)
    if groups.column is not None:
        raise InputError(f"export takes --per class, but not a column such as {quoted(per)}.")
    if groups.warning:
        warnings.warn(groups.warning, stacklevel=3)
    return groups.for_rows(None)


def _add_ensemble(
    graph: Graph,
    ensemble: Ensemble,
    inputs: ExportedInputs,
    chosen: Predictor,
    coverage: float | None,
    class_quantiles: np.ndarray | None,
) -> list[str]:
    """Returns the names of the members in the graph. A coverage needs them all."""
    trained, info = ensemble.trained, ensemble.trained.task.info
    for name in set(graph.input_names) & set(outputs.OUTPUTS):
        raise InputError(f"The column {quoted(name)} has the name of an output. Train it renamed.")
    used = [at for at, weight in enumerate(chosen.weights) if weight > 0 or coverage is not None]
    members = export_members(graph, trained, used, inputs)
    chosen = replace(chosen, weights=tuple(chosen.weights[index] for index in used))
    if ensemble.has_classes:
        outputs.add_classes(graph, members, chosen, info.names)
    elif trained.task.has_probabilities:
        outputs.add_labels(graph, members, chosen, info.outputs)
    else:
        outputs.add_values(graph, members, chosen, info)
    if coverage is not None:
        weights = np.array(ensemble.run_analysis.predictor(None).weights)
        if trained.task.has_probabilities:
            outputs.add_sets(
                graph, members, weights, ensemble.calibration, coverage, class_quantiles
            )
        else:
            outputs.add_intervals(graph, members, weights, ensemble.calibration, coverage, info)
    return [trained.names[index] for index in used]


def _write(model: Any, file: Path, tokenizer: str | None) -> list[Path]:
    import onnx

    written = [file]
    if sum(len(each.raw_data) for each in model.graph.initializer) > _LARGEST_FILE:
        written.append(file.with_name(f"{file.name}.data"))
        onnx.save_model(model, file, save_as_external_data=True, location=written[-1].name)
    else:
        onnx.save_model(model, file)
    if tokenizer is not None:
        written.append(file.with_suffix(".tokenizer.json"))
        written[-1].write_text(tokenizer, encoding="utf-8")
    return written


def _compare(
    file: Path,
    ensemble: Ensemble,
    inputs: ExportedInputs,
    chosen: Predictor,
    coverage: float | None,
    per: str | None,
) -> float:
    """The largest difference from `predict`, on all the made-up examples and on one alone."""
    import onnxruntime

    with warnings.catch_warnings(action="ignore"):  # Of missing values and unseen categories.
        expected = _as_outputs(
            ensemble.predict(inputs.examples, chosen, coverage=coverage, per=per), ensemble
        )
    try:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
        names = [each.name for each in session.get_outputs()]
        together = session.run(names, inputs.feed)
        alone = session.run(names, {name: each[:1] for name, each in inputs.feed.items()})
    except Exception as error:  # Its errors have no class in common.
        raise RunError(f"ONNX Runtime cannot run the exported model: {error}") from None
    scale, largest = np.array(ensemble.trained.task.info.target_scale or 1), 0.0
    for name, rows, row in zip(names, together, alone, strict=True):
        found = np.concatenate([rows, row]).reshape(len(rows) + 1, -1)
        wanted = np.concatenate([expected[name], expected[name][:1]]).reshape(found.shape)
        is_exact = name == "set" or (
            ensemble.trained.task.has_probabilities and name == "prediction"
        )
        if is_exact or chosen.rule == "vote":
            same = found == wanted if is_exact else np.isclose(found, wanted)
            difference = 1 - same.all(axis=1).mean()
            limit = _MOST_TIES
        else:
            difference = np.max(np.abs(found - wanted) / scale)
            limit, largest = _TOLERANCE, max(largest, float(difference))
        if not difference <= limit:
            raise RunError(
                f"The exported model's {name} differs from predict's by {difference:.2g}, and the "
                f"limit is {limit:g}. Nothing was written."
            )
    return largest


def _as_outputs(frame: Any, ensemble: Ensemble) -> dict[str, np.ndarray]:
    """What `predict` returned, as the file's outputs."""
    if not ensemble.trained.task.has_probabilities:
        names = ("prediction", "lower", "upper")
        return {name: frame.filter(regex=f"^{name}").to_numpy() for name in names}
    found = {
        "prediction": frame.filter(regex="^prediction").to_numpy(),
        "probabilities": frame.filter(regex="^probability_").to_numpy(),
    }
    if "set" in frame:
        found["set"] = np.array(
            [[n in list(each) for n in ensemble.names] for each in frame["set"]]
        )
    return found
