"""Draws the labelled rows on which a model is explained, without holding all the others."""

import numpy as np

from analysis.explanation.result import Sample
from analysis.io.columns import Column, Columns
from analysis.io.errors import InputError
from analysis.io.table import Table, concatenated
from analysis.predictions import Predictions
from members.data.chunked import prepare_chunk, rows_of
from members.data.labelled import LabelledInput
from orchestrator.predict.ensemble import Ensemble
from orchestrator.predict.pools import over_table, over_values


def sample_of_stored(
    ensemble: Ensemble, columns: Columns, stored: Predictions, size: int
) -> Sample:
    """From the columns that a run stored beside its predictions."""
    inputs = ensemble.input_columns
    if inputs is None or (columns.columns, columns.rows) != (inputs.columns, stored.examples):
        raise InputError("The run's stored columns are not those of its model and predictions.")
    chosen, weights = _draw(stored.examples, size, stored.example_weights())
    values = columns.take(chosen)
    model = over_values(ensemble, ensemble.run_analysis.predictor(None), inputs, values)
    return Sample(model, Columns.of(inputs.columns, values), stored.labels[chosen], weights)


def sample_of_input(
    ensemble: Ensemble,
    opened: LabelledInput,
    places: np.ndarray,
    size: int,
    weights: np.ndarray | None = None,
) -> Sample:
    """From the labelled rows at these `places` among `opened.rows`, with a weight for each."""
    chosen, weights = _draw(len(places), size, weights)
    order = np.argsort(places[chosen])
    places, weights = places[chosen][order], weights[order]
    inputs, predictor = ensemble.input_columns, ensemble.run_analysis.predictor(None)
    takes_table = inputs is None or ensemble.trained.needs_table
    wanted, values, tables = opened.rows[places], [], []
    for chunk in opened.inputs:
        held = rows_of(chunk)
        rows = wanted[(held.start <= wanted) & (wanted < held.stop)] - held.start
        prepared = prepare_chunk(opened.preprocessor, opened.inputs.examples, chunk, opened.said)
        if inputs is not None:
            values.append(inputs.values(prepared.split, rows))
        if takes_table and prepared.columns is not None:
            tables.append(prepared.columns.take(rows))
    if inputs is None:
        names = opened.preprocessor.input_columns()
        columns = Columns.of(list(map(Column, names)), np.full((len(wanted), len(names)), np.nan))
    else:
        columns = Columns.of(inputs.columns, np.concatenate(values))
    if inputs is None or takes_table:
        table = concatenated(tables)
        model = over_table(ensemble, predictor, table, _names_in(table, columns.names))
    else:
        model = over_values(ensemble, predictor, inputs, columns.take())
    return Sample(model, columns, opened.targets[places], weights)


def _draw(count: int, size: int, weights: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """At most `size` of the rows that have a weight, and their weights."""
    weights = np.ones(count) if weights is None else weights
    candidates = np.flatnonzero(weights)
    size = min(size, len(candidates))
    if size < 2:
        raise InputError("explain needs at least two labelled rows.")
    chosen = np.sort(np.random.default_rng(0).choice(candidates, size, replace=False))
    return chosen, weights[chosen]


def _names_in(table: Table, names: list[str]) -> list[str]:
    if len(names) == len(table.columns) == 1:  # A list of texts has no name.
        return list(table.columns)
    return [table.find(name, "explain") for name in names]
