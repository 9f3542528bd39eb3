"""Labelled rows, their split, and the task that they pose."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from topwork.finetune.core.recipe import Recipe
from topwork.finetune.data.examples import Examples, LabelledExamples, Roles, Rows, Split
from topwork.finetune.data.profile import DataProfile
from topwork.finetune.data.readers import sources
from topwork.finetune.data.splits import copies, leaks
from topwork.finetune.data.splits.holdout import (
    folds_of,
    has_few_rows,
    make_split,
    may_cross_validate,
    turns_of,
)
from topwork.finetune.data.usable import unlabelled_inputs
from topwork.finetune.tasks import Task

ROWS_CHECKED_FOR_LEAKS = 5_000
MAX_TARGET_VALUES = 2**22


class SplitKeys(NamedTuple):
    """For each row, what decides its side of the split."""

    bonds: np.ndarray
    """Rows with the same number stay together."""
    hashes: np.ndarray
    times: np.ndarray


@dataclass(frozen=True)
class Dataset:
    examples: LabelledExamples
    roles: Roles
    split: Split
    task: Task
    keys: SplitKeys
    sources: Sequence[Examples]
    """As the user gave them."""
    may_cross_validate: bool = False
    has_few_rows: bool = False
    """If so, methods are cross-validated, and in the end trained on the validation rows too."""
    unlabelled: pa.Table | None = None
    """The inputs of more rows, for distillation."""
    trained_on: int = 0
    """The given test rows that were left out, being copies of training or validation rows."""
    drifts_with: str | None = None
    """A date that the labels drift with, if the rows could not be split by it."""

    @classmethod
    def cut(
        cls,
        examples: LabelledExamples,
        roles: Roles,
        kind: type[Task],
        keys: SplitKeys,
        given: Sequence[Examples],
        recipe: Recipe,
    ) -> Self:
        labels, times = examples.labels, keys.times if roles.time else None
        split = make_split(
            kind.strata(labels), keys.bonds, examples.parts, keys.hashes, recipe, times
        )
        task = kind.from_labels(labels[split.train], roles.labels, recipe)
        may_fold = may_cross_validate(examples.parts, recipe)
        is_few = may_fold and has_few_rows(split, task.width)
        return cls(examples, roles, split, task, keys, given, may_fold, is_few)

    @cached_property
    def seen(self) -> LabelledExamples:
        """The training and then the validation rows: all that a method may look at."""
        return self.examples.take(np.concatenate(self.split[:2]))

    @cached_property
    def seen_split(self) -> Split:
        """In `seen`, so it has no test rows."""
        train, validation = np.split(np.arange(len(self.seen)), [len(self.split.train)])
        return Split(train, validation, train[:0])

    @cached_property
    def test(self) -> LabelledExamples:
        return self.examples.take(self.split.test)

    @cached_property
    def test_as_given(self) -> Examples:
        """With all the columns that their source had."""
        source = next((each for each in self.sources[1:] if "test" in each.parts), self.sources[0])
        return source.take(self.test.source_rows)

    @cached_property
    def profile(self) -> DataProfile:
        return DataProfile.of(self.seen, self.roles)

    @property
    def left_out(self) -> int:
        return sum(map(len, self.sources)) - sum(map(len, self.split))

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the inputs, labels and split. It is the same whatever format held them."""
        digest = hashlib.sha256()
        for rows in self.split:
            digest.update(self.examples.hashes[rows].tobytes())
            digest.update(repr(self.examples.label_column.take(rows).to_pylist()).encode())
        return digest.hexdigest()

    @cached_property
    def leaks(self) -> list[str]:
        """The columns that alone predict the label suspiciously well. This chooses nothing."""
        kinds = self.roles.inputs
        if len(kinds) == 1:
            return []
        table, targets = self.sample(np.concatenate(self.split), ROWS_CHECKED_FOR_LEAKS)
        names = (name for name in kinds if kinds[name] != "image" and name != self.roles.time)
        return [name for name in names if leaks.gives_away(table[name], kinds[name], targets)]

    @cached_property
    def is_tested_on_seen_rows(self) -> bool:
        """As when the training file itself is given for the test."""
        if "test" not in self.examples.parts:
            return False
        matches = copies.SeenRows.of(self.seen, self.roles).matches(self.test)
        return bool((matches != copies.NO_MATCH).all())

    def folds(self, seed: int) -> list[Split]:
        """Of `seen`. The first is the split itself."""
        if not self.may_cross_validate:
            return [self.seen_split]
        bonds = self.keys.bonds[np.concatenate(self.split[:2])]
        return folds_of(self.seen_split, self.task.strata(self.seen.labels), bonds, seed)

    def sample(self, rows: Rows, count: int) -> tuple[pa.Table, np.ndarray]:
        """Shuffled inputs, and their targets as vectors."""
        count = min(count, MAX_TARGET_VALUES // self.task.width)
        sample = self.examples.take(np.random.default_rng(0).permutation(rows)[:count])
        sample = sample.take(np.flatnonzero(self.task.knows(sample.labels)))
        return sample.table, self.task.as_vectors(self.task.encode(sample.labels)).numpy()

    def with_share(self, share: float, seed: int) -> Dataset:
        """With about this share of the training rows, and some of each stratum.

        Under one seed, each share holds the smaller ones.
        """
        train = self.split.train
        turns = turns_of(self.task.strata(self.examples.labels[train]), seed)
        return replace(self, split=self.split._replace(train=train[turns < share]))

    def resplit(self, recipe: Recipe) -> Dataset:
        other = self.cut(
            self.examples, self.roles, type(self.task), self.keys, self.sources, recipe
        )
        other = replace(other, trained_on=self.trained_on)
        return other.with_unlabelled(self.unlabelled) if self.unlabelled else other

    def with_test_fold(self, fold: int, recipe: Recipe) -> Dataset:
        """The task stays the same, so that the folds' predictions can be pooled."""
        labels, (bonds, hashes, _) = self.examples.labels, self.keys
        strata, parts = self.task.strata(labels), self.examples.parts
        split = make_split(strata, bonds, parts, hashes, recipe, fold=fold)
        train = split.train[self.task.knows(labels[split.train])]
        other = replace(self, split=split._replace(train=train))
        return other.with_unlabelled(self.unlabelled) if self.unlabelled else other

    def with_unlabelled(self, data: object, encoding: str | None = None) -> Dataset:
        held_out = self.examples.take(np.concatenate(self.split[1:]))
        source = sources.read(data, self.roles.inputs, encoding)
        return replace(self, unlabelled=unlabelled_inputs(source, self.roles, held_out))
