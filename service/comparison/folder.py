"""The run folder. A run is built aside and moved in when done, so an old one survives a failure."""

import itertools
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock, Timeout
from safetensors import SafetensorError

from topwork.finetune.errors import InputError, first_line, listed
from topwork.service.comparison.results import FORMAT, Glimpses, Plan, Results, Setup

RESULTS, SPLIT, MODELS, PREDICTIONS = "results.json", "split.csv", "models", "predictions"
GLIMPSES, SUSPECTS = "glimpses.json", "suspects.csv"
PAIRING = f"{PREDICTIONS}/pairing.safetensors"
REPORTS = ("report.html", "report.md")
ENTRIES = (MODELS, PREDICTIONS, SPLIT, GLIMPSES, SUSPECTS, *REPORTS, RESULTS)
REFIT = "refit"
DRAFT, SETUP = ".unfinished", ".plan.json"


def default_for(data: object, *, overwrite: bool) -> Path:
    """runs/NAME, or the first of runs/NAME-2 and so on that is free."""
    is_named = isinstance(data, str | os.PathLike)
    name = (Path(str(data)).resolve().name.partition(".")[0] if is_named else "") or "run"
    numbered = (f"{name}-{number}" for number in itertools.count(2))
    folders = (Path("runs", each) for each in itertools.chain([name], numbered))
    return next(folder for folder in folders if overwrite or not _entries(folder))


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
    """Yield a folder to build the run in. Its entries replace an old run's, and nothing else."""
    draft, lock = folder / DRAFT, FileLock(folder / ".lock", blocking=False)
    is_new = not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(f"Another run is writing {folder}. Wait, or give another --out.") from None
    except OSError as error:
        raise InputError(
            f"{folder} cannot be written ({first_line(error)}). Give another --out."
        ) from None
    try:
        check(folder, overwrite=overwrite)
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        yield draft
        # results.json marks a finished run, so it goes first and comes back last.
        (folder / RESULTS).unlink(missing_ok=True)
        for name in ENTRIES:
            if (folder / name).exists():
                (folder / name).rename(draft / f"old-{name}")
            if (draft / name).exists():
                (draft / name).rename(folder / name)
        (folder / SETUP).unlink(missing_ok=True)
    except InputError:
        (folder / SETUP).unlink(missing_ok=True)  # It did not work.
        raise
    finally:
        if _is_run(folder) or not _is_run(draft):  # Never delete the only finished run.
            shutil.rmtree(draft, ignore_errors=True)
        with suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


def keep_setup(folder: Path, plan: Plan, setup: Setup) -> None:
    """It stays until the run has finished, so that a second try need not measure again."""
    saved = {"for": _identity(plan), "setup": setup.model_dump()}
    (folder / SETUP).write_text(json.dumps(saved), encoding="utf-8")


def kept_setup(folder: Path, plan: Plan) -> Setup | None:
    with suppress(OSError, ValueError, KeyError):
        saved = json.loads((folder / SETUP).read_bytes())
        return Setup.model_validate(saved["setup"]) if saved["for"] == _identity(plan) else None
    return None


def read_results(folder: Path) -> Results:
    if not (folder / RESULTS).is_file():
        state = "is not a model or a finished run" if folder.exists() else "does not exist"
        raise InputError(f"{folder} {state}. Give a folder that topwork compare or fit wrote.")
    with explaining_damage(folder / RESULTS):
        saved = json.loads((folder / RESULTS).read_bytes())
        if saved["format"] <= FORMAT:
            return Results.model_validate(saved)
    raise InputError(f"{folder} is a run of format {saved['format']}. Upgrade Topwork to open it.")


def read_predictions(folder: Path, method: str, columns: list[str] | None = None) -> pa.Table:
    with explaining_damage(path := folder / PREDICTIONS / f"{Path(method).name}.parquet"):
        return pq.ParquetFile(path).read(columns)


def read_glimpses(folder: Path) -> Glimpses:
    with explaining_damage(folder / GLIMPSES):
        return Glimpses.model_validate_json((folder / GLIMPSES).read_bytes())


def best_model_of(folder: Path) -> Path:
    return folder / MODELS / Path(read_results(folder).best).name


@contextmanager
def explaining_damage(file: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        raise InputError(
            f"{file} is missing or damaged ({first_line(error)}). "
            f"The run's models can still be used, from its {MODELS} folder."
        ) from error


def _identity(plan: Plan) -> list[object]:
    return [plan.data.fingerprint, plan.recipe, plan.device, plan.precision]


def _is_run(folder: Path) -> bool:
    """Other programs write files called results.json too."""
    with suppress(OSError, ValueError, TypeError):
        keys = set(json.loads((folder / RESULTS).read_bytes()))
        return keys >= {"format", "best", "verdict", "methods"}
    return False


def _entries(folder: Path) -> list[str]:
    ours = (DRAFT, SETUP, ".lock", ".DS_Store")
    return sorted(path.name for path in folder.glob("*") if path.name not in ours)
