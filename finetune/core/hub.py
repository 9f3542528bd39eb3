"""A model's name or path becomes a local folder."""

import json
import os
from functools import partial
from pathlib import Path
from typing import Any

from topwork.finetune.core import sandbox
from topwork.finetune.core.budget import downloading
from topwork.finetune.core.errors import InputError, first_line, is_disk_full
from topwork.finetune.core.events import stage

SETTINGS_FILES = ["*.json", "*.txt", "*.model"]
OTHER_RUNTIMES = ["onnx/*", "openvino/*", "coreml/*"]
WEIGHT_FORMATS = ["model*.safetensors", "pytorch_model*.bin"]
"""In order of preference. The second is read as tensors only, never as code."""
DENSE_WEIGHTS = ["*_Dense/model.safetensors", "*_Dense/pytorch_model.bin"]
"""The small layers that a sentence-transformers model may have after its pooling."""
MAX_TIMEOUT_SECONDS = 86_400


def fetch(name: str, *, weights: bool) -> Path:
    """The folder that holds a model's settings and tokenizer, and its weights if asked.

    A Hub name may end in @REVISION.
    """
    if (local := Path(name).expanduser()).is_dir():
        if not (local / "config.json").is_file():
            raise InputError(
                f"The backbone folder {name} has no config.json. "
                "Give a folder that transformers or timm saved."
            )
        if weights and sandbox.is_active() and not any(local.glob(WEIGHT_FORMATS[0])):
            raise _not_safetensors(name)
        return local
    repository, _, revision = name.partition("@")
    download = partial(_download, repository, revision or None)
    if not weights:
        return download(SETTINGS_FILES)
    for pattern in WEIGHT_FORMATS:
        folder = download([*SETTINGS_FILES, *DENSE_WEIGHTS, pattern])
        if any(folder.glob(pattern)):
            return folder
        if sandbox.is_active():
            raise _not_safetensors(name)
    if is_offline():
        raise _not_here(name)
    raise InputError(
        f'No weights of "{name}" could be downloaded. Check the network, '
        "or give --backbone a model with PyTorch weights or a local folder."
    )


def assets(*names: str) -> Path:
    """A place beside the Hub's cache for what Topwork fetches or makes itself."""
    from huggingface_hub import constants

    return Path(constants.HF_ASSETS_CACHE, "topwork", *names)


def is_offline() -> bool:
    from huggingface_hub import is_offline_mode

    return is_offline_mode()


def cap_timeout() -> None:
    """Some mirrors ask for a timeout of years, and httpcore2 overflows on one of over 24 days."""
    from huggingface_hub import constants

    if constants.HF_HUB_ETAG_TIMEOUT > MAX_TIMEOUT_SECONDS:
        constants.HF_HUB_ETAG_TIMEOUT = MAX_TIMEOUT_SECONDS
        os.environ["HF_HUB_ETAG_TIMEOUT"] = str(MAX_TIMEOUT_SECONDS)  # For child processes.


def revision_of(folder: Path) -> str | None:
    """The commit that a folder in the Hub's cache holds."""
    return folder.name if folder.parent.name == "snapshots" else None


def read_settings(path: Path) -> dict[str, Any]:
    """One of a model's JSON files, or nothing if the model has no such file."""
    return json.loads(path.read_bytes()) if path.is_file() else {}


def _not_safetensors(name: str) -> InputError:
    return InputError(f'"{name}" has no weights in safetensors, and a server loads no others.')


def _not_here(name: str) -> InputError:
    return InputError(
        f'"{name}" is not on this machine, and HF_HUB_OFFLINE is set. Fetch it with '
        f"topwork backbones download {name}, or give --backbone a local folder."
    )


def _download(repository: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import httpx
    from huggingface_hub.utils.tqdm import disable_progress_bars

    cap_timeout()
    try:
        with stage(f"fetching {repository}", 1), disable_progress_bars(), downloading():
            folder = snapshot_download(
                repository,
                revision=revision,
                allow_patterns=patterns,
                ignore_patterns=OTHER_RUNTIMES,
            )
    except (OSError, RuntimeError, httpx.HTTPError, errors.HFValidationError) as error:
        if is_disk_full(error):
            raise OSError(f'There is no room to download "{repository}". See HF_HOME.') from None
        raise _explained(error, repository, revision) from error
    return Path(folder)


def _explained(error: BaseException, repository: str, revision: str | None) -> InputError:
    from huggingface_hub import errors

    if is_offline():
        return _not_here(f"{repository}@{revision}" if revision else repository)
    if isinstance(error, errors.LocalEntryNotFoundError):  # It says only that no copy is cached.
        error = error.__cause__ or error
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if isinstance(error, errors.GatedRepoError):
        return InputError(
            f'"{repository}" is gated. Accept its terms at https://huggingface.co/{repository}, '
            "and set HF_TOKEN to a token of that account."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return InputError(
            f'"{repository}" has no revision "{revision}". After the @, give a commit, a tag or '
            "a branch."
        )
    if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
        return InputError(
            f'The backbone "{repository}" is neither a folder nor a model that the Hugging '
            "Face Hub will serve. Check the spelling; a private model needs HF_TOKEN."
        )
    advice = "Try again later" if status else "Check the network"
    return InputError(
        f'"{repository}" could not be downloaded from the Hugging Face Hub ({first_line(error)}). '
        f"{advice}, or give --backbone a local folder."
    )
