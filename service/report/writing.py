"""Reports as files."""

from collections.abc import Callable
from pathlib import Path

from topwork.finetune.core.atomic import check_free, write_text
from topwork.finetune.core.errors import InputError
from topwork.finetune.data.examples import StrPath
from topwork.service import run_folder
from topwork.service.dispensable import dispensable
from topwork.service.report import markup, of_run
from topwork.service.report.document import Document
from topwork.service.results import Results

FORMS: dict[str, Callable[[Document], str]] = {".html": markup.as_html, ".md": markup.as_markdown}


def finish(run: Path, results: Results) -> None:
    """Write a new run's reports and model cards, and last of all results.json."""
    from topwork.service.report import model_card  # It imports PyTorch, and `report` need not.

    with dispensable("the model cards", results.notices):
        for model in (run / run_folder.MODELS).iterdir():
            _write(model_card.document(results, model.name), model / "README.md")
    with dispensable("the report", results.notices):
        document = of_run.document(run, results, no_examples=False)
        for name in run_folder.REPORTS:
            _write(document, run / name)
    write_text(run / run_folder.RESULTS, results.model_dump_json(indent=2))


def report(
    *folders: StrPath,
    out: StrPath | None = None,
    no_examples: bool = False,
    overwrite: bool = False,
) -> Path:
    """Make a run's report again, or set several runs side by side. Return the file."""
    runs = [Path(each).expanduser() for each in folders]
    results = {run: run_folder.read_results(run) for run in runs}
    if not results:
        raise InputError("Name a run folder, or several to set side by side.")
    if len(results) == 1 and out is None:
        paths = [runs[0] / name for name in run_folder.REPORTS]
    else:
        paths = [out := Path(out or "comparison.html").expanduser()]
        if out.suffix.lower() not in FORMS:
            raise InputError(f"--out {out} must end in .html or .md.")
        check_free(out, overwrite=overwrite)
    if len(results) == 1:
        document = of_run.document(runs[0], results[runs[0]], no_examples=no_examples)
    else:
        from topwork.service.report import of_runs

        document = of_runs.document(results)
    for path in paths:
        _write(document, path)
    return paths[0]


def _write(document: Document, path: Path) -> None:
    text = FORMS[path.suffix.lower()](document)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, text)
