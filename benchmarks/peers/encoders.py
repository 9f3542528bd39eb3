"""MiniLM's embeddings, by sentence-transformers and by ONNX Runtime in int8."""

from collections.abc import Callable
from functools import partial
from itertools import batched

import numpy as np
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer

MINILM, QUANTISED = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
BATCH_SIZE, MAX_TOKENS = 64, 256

type Encoder = Callable[[list[str]], np.ndarray]


def sentence_transformers(precision: str, device: str) -> Encoder:
    """The library sorts the texts by length itself."""
    dtype = {"bf16": "bfloat16", "fp32": "float32"}[precision]
    model = SentenceTransformer(MINILM, model_kwargs={"dtype": dtype}, device=device)
    return partial(model.encode, show_progress_bar=False, batch_size=BATCH_SIZE)


def onnx_runtime() -> Encoder:
    """The Hub's dynamically quantised export, on batches of texts of like length."""
    from onnxruntime import InferenceSession

    graph = InferenceSession(hf_hub_download(QUANTISED, "onnx/model_quantized.onnx"))
    tokenizer = Tokenizer.from_file(hf_hub_download(QUANTISED, "tokenizer.json"))
    tokenizer.enable_truncation(max_length=MAX_TOKENS)
    tokenizer.no_padding()

    def mean_pooled(batch: tuple[list[int], ...]) -> np.ndarray:
        lengths = np.array([[len(each)] for each in batch])
        is_token = np.arange(lengths.max()) < lengths  # (texts, tokens)
        ids, types = np.zeros((2, *is_token.shape), np.int64)
        ids[is_token] = [token for each in batch for token in each]
        mask = is_token.astype(np.int64)
        hidden, *_ = graph.run(
            None, {"input_ids": ids, "token_type_ids": types, "attention_mask": mask}
        )
        return np.vecmat(np.divide(is_token, lengths, dtype=np.float32), hidden)

    def encode(texts: list[str]) -> np.ndarray:
        tokens = [each.ids for each in tokenizer.encode_batch(texts)]
        by_length = sorted(range(len(texts)), key=lambda row: len(tokens[row]))
        batches = batched((tokens[row] for row in by_length), BATCH_SIZE, strict=False)
        return np.concatenate([*map(mean_pooled, batches)])[np.argsort(by_length)]

    return encode
