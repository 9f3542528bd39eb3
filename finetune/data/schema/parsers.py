"""Each column's parser: settled on the training file, saved with the model, and used ever after."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from topwork.finetune.core.recipe import Recipe
from topwork.finetune.data.examples import Examples
from topwork.finetune.data.schema.dates import DateParser
from topwork.finetune.data.schema.label_lists import FlagParser, LabelListParser
from topwork.finetune.data.schema.numbers import NumberParser

type Parser = NumberParser | DateParser | LabelListParser | FlagParser

KINDS: dict[str, type[Parser]] = {
    "number": NumberParser,
    "date": DateParser,
    "label list": LabelListParser,
    "flag": FlagParser,
}


def fit(examples: Examples, kinds: Mapping[str, str], recipe: Recipe) -> dict[str, Parser]:
    """For the columns whose kind has a parser."""
    table, parsers = examples.table, dict[str, Parser]()
    decimal = NumberParser().shown_in_table(table) if "number" in kinds.values() else None
    order = DateParser().shown_in_table(table) if "date" in kinds.values() else None
    for name, kind in kinds.items():
        match kind:
            case "number":
                parsers[name] = NumberParser.fit(examples, name, recipe.decimal, decimal)
            case "date":
                parsers[name] = DateParser.fit(examples, name, recipe.date_order, order)
            case "label list":
                parsers[name] = LabelListParser.fit(table[name])
            case "flag":
                parsers[name] = FlagParser.fit(table[name])
    return parsers


def as_settings(parsers: Mapping[str, Parser]) -> dict[str, Any]:
    names = {kind: name for name, kind in KINDS.items()}
    return {name: {"kind": names[type(each)], **asdict(each)} for name, each in parsers.items()}


def from_settings(settings: Mapping[str, Any]) -> dict[str, Parser]:
    return {name: KINDS[each.pop("kind")](**each) for name, each in settings.items()}


def of_format_1(
    columns: Mapping[str, Any], label_kind: str, classes: list[str]
) -> dict[str, Parser]:
    """Such a model kept one notation for all its columns, and nothing of its labels'."""
    notation = columns["notation"]
    usual: dict[str, Parser] = {
        "number": NumberParser(notation["decimal"]),
        "date": DateParser(notation["date_order"]),
        "label list": LabelListParser.keeping(set(classes)),
        "flag": FlagParser(blank_is_no=None),
    }
    kinds = {columns["weight"]: "number"} | columns["inputs"]
    kinds |= dict.fromkeys(columns["labels"], label_kind)
    return {name: usual[kind] for name, kind in kinds.items() if name and kind in usual}
