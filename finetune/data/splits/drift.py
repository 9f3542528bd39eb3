"""Whether labels change over time, so that a random split would flatter the scores."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from topwork.finetune.data.examples import Roles

ROWS_SAMPLED, MIN_ROWS = 2_000, 24
MAX_COLUMNS_TRIED, MAX_OUTPUTS, MAX_FEATURES_A_SPLIT = 3, 16, 30
NEWEST_SHARE = 0.2
MIN_GAIN, MIN_STANDARD_ERRORS = 0.05, 3
"""What knowing their contemporaries must add to R² on the newest rows."""

NOT_OF_THE_ROW = re.compile(
    r"(?i:birth|manufactur)|(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))(?i:born|dob|built|founded)(?![a-z])"
)
"""Such a date gives an age, and new rows will not have later ones."""


def dates_of_rows(roles: Roles) -> list[str]:
    dates = (name for name, kind in roles.inputs.items() if kind == "date")
    return [name for name in dates if not NOT_OF_THE_ROW.search(name)]


def drifting_column(table: pa.Table, roles: Roles, targets: np.ndarray) -> str | None:
    """The date by which the newest rows are hardest to predict from the older ones, if any is."""
    if not (dated := dates_of_rows(roles)) or len(table) < MIN_ROWS:
        return None
    features = {name: _as_numbers(table[name]) for name in roles.modalities["table"]}
    if targets.shape[1] > MAX_OUTPUTS:  # A random projection keeps squared errors in proportion.
        targets = targets @ np.random.default_rng(0).normal(size=(targets.shape[1], MAX_OUTPUTS))
    # A pattern that comes round again is no drift.
    cycles = (pc.day_of_year, pc.day, pc.day_of_week, pc.hour)
    calendar = [cycle(table[name]).to_numpy() for name in dated for cycle in cycles]
    matrix = np.column_stack([*features.values(), *calendar])
    gains = {name: _gain(matrix, targets, features[name]) for name in dated[:MAX_COLUMNS_TRIED]}
    name = max(gains, key=gains.__getitem__)
    return name if gains[name] > MIN_GAIN else None


def _gain(features: np.ndarray, targets: np.ndarray, times: np.ndarray) -> float:
    """Predict each half of the newest rows from the older ones, without and with the other half."""
    from sklearn.ensemble import ExtraTreesRegressor

    def errors(train: np.ndarray, test: np.ndarray) -> np.ndarray:
        tried = min(features.shape[1], MAX_FEATURES_A_SPLIT)
        trees = ExtraTreesRegressor(30, min_samples_leaf=2, max_features=tried, random_state=0)
        trees.fit(features[train], targets[train].squeeze())
        guesses = trees.predict(features[test]).reshape(len(test), -1)
        return np.asarray(((guesses - targets[test]) ** 2).sum(1))

    if np.isnan(times).mean() > 0.5:
        return 0.0
    is_new = times >= np.nanquantile(times, 1 - NEWEST_SHARE, method="higher")
    old, new = np.flatnonzero(~is_new), np.random.default_rng(0).permutation(np.flatnonzero(is_new))
    if len(new) < 4 or len(old) < len(times) / 4:
        return 0.0
    first, second = np.array_split(new, 2)
    informed = [errors(np.append(old, second), first), errors(np.append(old, first), second)]
    gains = (errors(old, new) - np.concatenate(informed)) / (targets.var(0).sum() + 1e-12)
    is_clear = gains.mean() > MIN_STANDARD_ERRORS * gains.std() / np.sqrt(len(gains))
    return float(gains.mean()) if is_clear else 0.0


def _as_numbers(column: pa.ChunkedArray) -> np.ndarray:
    if pa.types.is_large_string(column.type):
        return np.asarray(column.combine_chunks().dictionary_encode().indices, float)
    values = column.cast(pa.int64()) if pa.types.is_timestamp(column.type) else column
    ranks = np.unique_inverse(values := values.to_numpy().astype(float)).inverse_indices
    return np.where(np.isnan(values), np.nan, ranks)  # Trees work in fp32, which blurs seconds.
