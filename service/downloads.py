"""Fetch what a machine with no network will need."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from topwork.finetune.backbones import fetch
from topwork.finetune.core.catalogue import CATALOGUE
from topwork.finetune.core.errors import InputError
from topwork.finetune.encoding.tokenizers import TiktokenTokenizer

VOCABULARIES = ("gpt2", "cl100k_base", "o200k_base")


def download(
    backbones: Sequence[str], tokenizers: Sequence[str]
) -> Iterator[tuple[str, str | None]]:
    """Each name, with the reason if it failed. Given none, the catalogue and the vocabularies."""
    if not (backbones or tokenizers):
        backbones, tokenizers = [entry.name for entry in CATALOGUE], VOCABULARIES
    jobs: dict[str, Callable[[], object]] = {
        **{name: partial(fetch, name, weights=True) for name in backbones},
        **{f"the {name} vocabulary": partial(TiktokenTokenizer.named, name) for name in tokenizers},
    }
    for name, job in jobs.items():
        try:
            job()
            yield name, None
        except InputError as error:
            yield name, str(error)
