"""The run folder. A run is built aside and moved in when done, so an old one survives a failure."""

import itertools
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock, Timeout
from safetensors import SafetensorError

from topwork.finetune.core.errors import InputError, first_line, is_disk_full, listed
from topwork.service.registry import METHODS
from topwork.service.results import FORMAT, ReportSamples, Results

RESULTS, SPLIT, MODELS, PREDICTIONS = "results.json", "split.csv", "models", "predictions"
REPORT_SAMPLES, SUSPECTS = "glimpses.json", "suspects.csv"
PAIRING = f"{PREDICTIONS}/pairing.safetensors"
REPORTS = ("report.html", "report.md")
ENTRIES = (MODELS, PREDICTIONS, SPLIT, REPORT_SAMPLES, SUSPECTS, *REPORTS, RESULTS)
DRAFT, PROGRESS, REPLACED, TRACKED = ".unfinished", "progress", "replaced", "tensorboard"


def default_for(data: object) -> Path:
    """runs/NAME, or the first of runs/NAME-2 and so on that holds no finished run."""
    is_named = isinstance(data, str | os.PathLike)
    name = (Path(str(data)).resolve().name.partition(".")[0] if is_named else "") or "run"
    numbered = (f"{name}-{number}" for number in itertools.count(2))
    folders = (Path("runs", each) for each in itertools.chain([name], numbered))
    return next(folder for folder in folders if not _entries(folder))


def check(folder: Path, *, overwrite: bool) -> None:
    """Refuse a folder in which a run would harm something."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--out {folder} is a file. Give a new or empty folder.")
    if _is_run(folder):
        if not overwrite:
            raise InputError(
                f"{folder} holds a finished run. Give another --out, or add --overwrite."
            )
    # A finished draft means that a run was stopped while it was being moved in.
    elif (entries := _entries(folder)) and not (folder / DRAFT / RESULTS).exists():
        raise InputError(
            f"--out {folder} holds something that is not a run ({listed(entries, 3)}). "
            "Give a new or empty folder."
        )


@contextmanager
def drafting(folder: Path, *, overwrite: bool) -> Iterator[Path]:
    """Yield a folder to build the run in, as an earlier try left it.

    Its entries then replace an old run's, and nothing else.
    """
    draft, lock = folder / DRAFT, FileLock(folder / ".lock", blocking=False)
    made = [each for each in (folder, *folder.parents) if not each.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
        draft.mkdir(exist_ok=True)
    except Timeout:
        raise InputError(f"Another run is writing {folder}. Wait, or give another --out.") from None
    except OSError as error:
        _unlock(lock)
        raise InputError(
            f"{folder} cannot be written ({first_line(error)}). Give another --out."
        ) from None
    try:
        check(folder, overwrite=overwrite)
        yield draft
        _move_in(draft, folder)
        shutil.rmtree(draft, ignore_errors=True)
    except BaseException as error:
        if not has_work(draft) and not isinstance(error, KeyboardInterrupt):
            shutil.rmtree(draft, ignore_errors=True)
        if is_disk_full(error):
            raise OSError(
                f"There is no room to write {folder}. Make some and run the same command again: "
                "it goes on from the work that is done."
            ) from error
        raise
    finally:
        _unlock(lock)
        with suppress(OSError):  # They are not empty.
            for each in made:
                each.rmdir()


def _unlock(lock: FileLock) -> None:
    if lock.is_locked:
        with suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()


def has_work(draft: Path) -> bool:
    """Whether anything would be lost by starting again."""
    trivial = [name for name, method in METHODS.items() if method.ignores_inputs]
    return any(path.stem not in trivial for path in (draft / PROGRESS).rglob("*.safetensors"))


def _move_in(draft: Path, folder: Path) -> None:
    """It can be stopped anywhere and run again. results.json goes first, and comes back last."""
    if not (cleared := draft / REPLACED / "all").exists():
        cleared.parent.mkdir(exist_ok=True)
        for name in reversed(ENTRIES):
            if (folder / name).exists():
                (folder / name).rename(cleared.with_name(name))
        cleared.touch()
    for name in ENTRIES:
        if (draft / name).exists():
            (draft / name).rename(folder / name)


def read_results(folder: Path) -> Results:
    if not (folder / RESULTS).is_file():
        state = "is not a model or a finished run" if folder.exists() else "does not exist"
        raise InputError(f"{folder} {state}. Give a folder that topwork compare or fit wrote.")
    with explaining_damage(folder / RESULTS):
        saved = json.loads((folder / RESULTS).read_bytes())
        if saved["format"] <= FORMAT:
            return Results.model_validate(_migrated(saved))
    raise InputError(f"{folder} is a run of format {saved['format']}. Upgrade Topwork to open it.")


def read_predictions(folder: Path, method: str, columns: list[str] | None = None) -> pa.Table:
    with explaining_damage(path := folder / PREDICTIONS / f"{Path(method).name}.parquet"):
        return pq.ParquetFile(path).read(columns)


def read_samples(folder: Path) -> ReportSamples:
    with explaining_damage(folder / REPORT_SAMPLES):
        return ReportSamples.model_validate_json((folder / REPORT_SAMPLES).read_bytes())


def model_of(folder: Path) -> Path:
    """The one that the run stands for."""
    return folder / MODELS / Path(read_results(folder).model).name


@contextmanager
def explaining_damage(file: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        raise InputError(
            f"{file} is missing or damaged ({first_line(error)}). "
            f"The run's models can still be used, from its {MODELS} folder."
        ) from error


def _migrated(saved: dict[str, Any]) -> dict[str, Any]:
    if saved["format"] == 1:  # Such a run stands for its best method, even if it has a refit.
        return saved | {"model": saved["best"], "weighted": bool(saved["recipe"]["weight"])}
    return saved


def _is_run(folder: Path) -> bool:
    """Other programs write files called results.json too."""
    with suppress(OSError, ValueError, TypeError):
        keys = set(json.loads((folder / RESULTS).read_bytes()))
        return keys >= {"format", "best", "verdict", "methods"}
    return False


def _entries(folder: Path) -> list[str]:
    ours = (DRAFT, TRACKED, ".lock", ".DS_Store")
    return sorted(path.name for path in folder.glob("*") if path.name not in ours)
