"""A backbone's own tokenizer, or a tiktoken encoding, behind one interface."""

import base64
import json
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Self

import pyarrow as pa
import tiktoken
import tokenizers

from topwork.finetune.core import hub
from topwork.finetune.core.budget import Budget, downloading
from topwork.finetune.core.errors import InputError, listed

DOWNLOAD_SECONDS = 120
GPT2_REPOSITORY = "openai-community/gpt2"
TEXTS_PER_CALL = 2_048


class BackboneTokenizer:
    FILE = "tokenizer.json"

    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        # Files may bake in their own padding and limit.
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = True  # A text that spells "[SEP]" is still only text.
        self._tokenizer = tokenizer

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(tokenizers.Tokenizer.from_file(str(folder / cls.FILE)))

    def save(self, folder: Path) -> None:
        (folder / self.FILE).write_text(self._tokenizer.to_str(), encoding="utf-8")

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def plain_copy(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_str(self._tokenizer.to_str())

    def markers(self) -> tuple[list[int], list[int]]:
        """The special tokens that the backbone expects before and after a text."""
        example = self._tokenizer.encode("a")
        words = [i for i, special in enumerate(example.special_tokens_mask) if not special]
        return example.ids[: words[0]], example.ids[words[-1] + 1 :]


class TiktokenTokenizer:
    FILE = "tiktoken.json"

    def __init__(self, name: str, pattern: str, ranks: dict[bytes, int]) -> None:
        self._name, self._pattern, self._ranks = name, pattern, ranks
        self._encoding = tiktoken.Encoding(
            name, pat_str=pattern, mergeable_ranks=ranks, special_tokens={}
        )

    @classmethod
    def named(cls, name: str) -> Self:
        """The encoding with this name, or the one that the model with this name uses."""
        known = tiktoken.list_encoding_names()
        encoding_name = name.lower()
        with suppress(KeyError):
            encoding_name = tiktoken.encoding_name_for_model(encoding_name)
        if encoding_name not in known:
            raise InputError(
                f'--tokenizer "{name}" is not a tiktoken encoding ({listed(known)}) '
                "or a model that tiktoken knows, such as gpt-4o."
            )
        if encoding_name in ("gpt2", "r50k_base"):
            return cls._gpt2()
        return cls._kept(encoding_name)

    @classmethod
    def _kept(cls, name: str) -> Self:
        """Kept under HF_HOME, so that one folder holds all that a machine with no network needs."""
        folder = hub.assets("tiktoken", name)
        with suppress(OSError, ValueError):  # It is not there, or was not written to its end.
            return cls.load(folder)
        encoding = _download(name)
        tokenizer = cls(encoding.name, encoding._pat_str, encoding._mergeable_ranks)
        with suppress(OSError):  # The cache may be read-only.
            folder.mkdir(parents=True, exist_ok=True)
            tokenizer.save(folder)
        return tokenizer

    @classmethod
    def _gpt2(cls) -> Self:
        """From the Hub, so that its mirrors and offline cache serve this vocabulary too."""
        from tiktoken.load import data_gym_to_mergeable_bpe_ranks
        from tiktoken_ext.openai_public import r50k_pat_str

        folder = hub.fetch(GPT2_REPOSITORY, weights=False)
        files = str(folder / "merges.txt"), str(folder / "vocab.json")
        return cls("gpt2", r50k_pat_str, data_gym_to_mergeable_bpe_ranks(*files))

    @classmethod
    def load(cls, folder: Path) -> Self:
        saved = json.loads((folder / cls.FILE).read_bytes())
        ranks = {base64.b64decode(token): rank for token, rank in saved["ranks"].items()}
        return cls(saved["name"], saved["pattern"], ranks)

    def save(self, folder: Path) -> None:
        ranks = {base64.b64encode(token).decode(): rank for token, rank in self._ranks.items()}
        saved = {"name": self._name, "pattern": self._pattern, "ranks": ranks}
        (folder / self.FILE).write_text(json.dumps(saved))

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [self._encoding.encode_ordinary(text) for text in texts]


Tokenizer = BackboneTokenizer | TiktokenTokenizer


def in_chunks(table: pa.Table, budget: Budget) -> Iterator[pa.Table]:
    """Tokenizing a large table at once would take gigabytes."""
    for start in range(0, len(table), TEXTS_PER_CALL):
        budget.check()
        yield table[start : start + TEXTS_PER_CALL]


def load_tokenizer(folder: Path) -> Tokenizer:
    is_tiktoken = (folder / TiktokenTokenizer.FILE).exists()
    return TiktokenTokenizer.load(folder) if is_tiktoken else BackboneTokenizer.load(folder)


def _download(name: str) -> tiktoken.Encoding:
    """tiktoken downloads with no time-out, so it does so in a thread that can be left behind."""
    if hub.is_offline() and "TIKTOKEN_CACHE_DIR" not in os.environ:
        raise InputError(
            f'The tiktoken vocabulary "{name}" is not on this machine, and HF_HUB_OFFLINE is set. '
            f"Fetch it with topwork backbones download --tokenizer {name}."
        )
    result: Future[tiktoken.Encoding] = Future()

    def get() -> None:
        try:
            result.set_result(tiktoken.get_encoding(name))
        except (OSError, ValueError) as error:
            result.set_exception(error)

    threading.Thread(target=get, daemon=True).start()
    try:
        with downloading():
            return result.result(DOWNLOAD_SECONDS)
    except (OSError, ValueError) as error:
        raise InputError(
            f'The tiktoken vocabulary "{name}" could not be downloaded ({type(error).__name__}). '
            "Check the network, point TIKTOKEN_CACHE_DIR at a copy, or leave out --tokenizer."
        ) from error
