"""Where jobs are taken in, for the API and the page alike. Nothing unchecked reaches the queue."""

import hashlib
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from pydantic import ValidationError

from topwork.finetune import catalogue, metrics, model_folder, tasks
from topwork.finetune.data import sources
from topwork.finetune.errors import InputError, listed, quoted
from topwork.finetune.recipe import Recipe, explain
from topwork.service import methods
from topwork.service.comparison import folder as run_folder
from topwork.service.comparison import sweeps
from topwork.service.server.home import ID, RUN, JobFolder
from topwork.service.server.jobs import ACTIVE, Job, Kind, Order, PredictOptions, Refusal
from topwork.service.server.settings import Serving
from topwork.service.server.store import Store

LONGEST_FILE_NAME = 200
FIRST_MODEL = "default"
MANIFESTS = f"{run_folder.MODELS}/*/{model_folder.MANIFEST}"


class Desk:
    def __init__(self, store: Store, serving: Serving) -> None:
        self.store, self._serving = store, serving
        names = [*(entry.name for entry in catalogue.CATALOGUE), *serving.allow]
        self._allowed = {name: _for_a_job(name) for name in names}
        paths = [path.expanduser().resolve() for path in serving.model]
        self.given_models = {path.name: path for path in paths}
        if len(self.given_models) < len(paths):
            raise InputError("Two --model folders have the same name. Rename one.")

    def new_upload(self, files: Mapping[str, tuple[str, BinaryIO]]) -> JobFolder:
        """`files` has the client's name and the contents for data, and for any test and so on."""
        self.store.home.forget_old_uploads()
        upload, digest, names = self._new_folder(), hashlib.sha256(), dict[str, str]()
        with _removed_on_failure(upload):
            upload.input.mkdir(parents=True)
            for part, (given, stream) in files.items():
                name = _safe_name(given)
                while name.lower() in map(str.lower, names.values()):
                    name = f"{part}-{name}"
                names[part] = name
                with (upload.input / names[part]).open("xb+") as copy:
                    shutil.copyfileobj(stream, copy)
                    copy.seek(0)
                    digest.update(hashlib.file_digest(copy, "sha256").digest())
            order = Order(kind="compare", files=names, options={}, fingerprint=digest.hexdigest())
            upload.order_file.write_text(order.model_dump_json(), encoding="utf-8")
        return upload

    def upload(self, name: str) -> JobFolder:
        upload = JobFolder(self.store.home.incoming / name)
        if not (ID.fullmatch(name) and upload.order_file.is_file()):
            raise Refusal(404, "This upload has been started, or has expired. Upload it again.")
        return upload

    def submit(
        self,
        kind: Kind,
        files: Mapping[str, tuple[str, BinaryIO]],
        options: Mapping[str, Any],
        model: str | None = None,
        key: str | None = None,
    ) -> Job:
        if kind == "predict" and len(files) > 1:
            raise InputError("A predict job takes data, and no other file.")
        terms, upload = self._terms(kind, options, model), self.new_upload(files)
        with _removed_on_failure(upload):
            return self._accept(upload, terms, key)

    def start(self, upload: JobFolder, options: Mapping[str, Any]) -> Job:
        return self._accept(upload, self._terms("compare", options, None), None)

    def retry(self, name: str) -> Job:
        """As a new job, which goes on from what the old one had done."""
        if (status := self.store.job(name).status) not in ("failed", "cancelled"):
            raise Refusal(
                409, f"Only a failed or cancelled job can be retried, not a {status} one."
            )
        old, upload = self.store.home.job(name), self._new_folder()
        terms = self._terms((order := old.order()).kind, order.options, order.model)
        self._check_room()
        with _removed_on_failure(upload):
            shutil.copytree(old.input, upload.input)
            with suppress(shutil.Error):  # Its process may still be ending. What is lost is redone.
                skipped = shutil.ignore_patterns(old.input.name, "*.partial")
                shutil.copytree(old.path, upload.path, ignore=skipped, dirs_exist_ok=True)
            upload.log.unlink(missing_ok=True)
            return self._accept(upload, terms, None)

    def delete(self, name: str) -> None:
        if (status := self.store.job(name).status) in ACTIVE:
            raise Refusal(409, f"This job is {status}. Cancel it first.")
        others = self.store.in_state(*ACTIVE)
        if users := [each for each in others if self.store.home.job(each).order().model == name]:
            raise Refusal(409, f"Job {users[0]} needs this job's model. Wait for it, or cancel it.")
        self.store.delete(name)

    def run_of(self, name: str) -> Path:
        if self.store.job(name).kind == "predict":
            raise Refusal(404, f"Job {name} labels rows, so it has no report and no model.")
        return self.store.result(name) / RUN

    def model_of(self, name: str, method: str | None = None) -> Path:
        """The folder of a job's model, or of one that the operator gave."""
        given = self.given_models
        first = next(iter(given.values()), None) if name == FIRST_MODEL else None
        source = given.get(name) or first or self.run_of(name)
        if not method:
            return methods.model_folder_of(source)
        models = {path.parent.name: path.parent for path in source.glob(MANIFESTS)}
        if method not in models:
            raise Refusal(404, f"{name} has no such model. It has: {listed(sorted(models), 20)}.")
        return models[method]

    def _terms(self, kind: Kind, options: Mapping[str, Any], model: str | None) -> dict[str, Any]:
        """What an order holds beside its files, once it is seen to be sound."""
        if (kind == "predict") != bool(model):
            raise InputError("Give model, the id of a finished job, with predict and only with it.")
        if not model:
            return {"kind": kind, "options": self._recipe(kind, dict(options))}
        try:
            checked = PredictOptions.model_validate(options)
        except ValidationError as error:
            raise InputError(explain(error, list(PredictOptions.model_fields))) from None
        folder, home = self.model_of(model, checked.method), self.store.home.path
        return {
            "kind": kind,
            "options": checked.model_dump(mode="json", exclude_unset=True),
            "model": model,
            "model_folder": str(folder.relative_to(home) if home in folder.parents else folder),
        }

    def _recipe(self, kind: Kind, options: dict[str, Any]) -> dict[str, Any]:
        if kind == "fit" and "method" in options:
            options = methods.with_only(str(options.pop("method")), options)
        recipe = Recipe.from_options(options)
        if len(methods.in_order(recipe.methods)) != 1 and kind == "fit":
            raise InputError('A fit job needs one "method" among its options.')
        if (recipe.device, recipe.devices, recipe.track) != ("auto", 1, None):
            raise InputError("The worker chooses the device, and has no tracker. Leave those out.")
        known = sorted({name for task in tasks.KINDS.values() for name in task.METRICS})
        if recipe.metric and metrics.name_of(recipe.metric) not in known:
            raise InputError(f"--metric cannot be {recipe.metric}. Use {listed(known, 20)}.")
        sweeps.values_of(recipe)
        checked = recipe.model_dump(mode="json", exclude_unset=True)
        named = [each for each in ("backbone", "image_backbone", "tokenizer") if checked.get(each)]
        return checked | {option: self._if_allowed(checked[option]) for option in named}

    def _if_allowed(self, option: str) -> str:
        known = {name: name for name in self._allowed.values()} | self._allowed
        # Not catalogue.named_in, which looks whether a client's text is a folder here.
        names = [option] if option in known else [name.strip() for name in option.split(",")]
        if others := [name for name in names if name not in known]:
            raise InputError(
                f"This server does not allow {quoted(others)}. Ask its operator to add --allow, "
                f"or use one of: {listed(self._allowed, 30)}."
            )
        return ",".join(known[name] for name in names)

    def _accept(self, upload: JobFolder, terms: dict[str, Any], key: str | None) -> Job:
        order = upload.order().model_copy(update=terms)
        upload.order_file.write_text(order.model_dump_json(indent=2), encoding="utf-8")
        name = hashlib.sha256(key.encode()).hexdigest()[:16] if key else upload.path.name
        folder = self.store.home.job(name)
        with self.store.home.lock():
            if self.store.status(name):
                upload.remove()
                if folder.order() != order:
                    raise Refusal(409, "This Idempotency-Key was used for a different job.")
            else:
                self._check_room()
                folder.remove()  # Of a submission that was cut off, or of a job that was deleted.
                upload.path.rename(folder.path)
                self.store.enqueue("job", name)
        return self.store.job(name)

    def _check_room(self) -> None:
        if len(self.store.in_state("queued")) >= self._serving.queue_length:
            raise Refusal(429, f"{self._serving.queue_length} jobs are waiting. Try later.")

    def _new_folder(self) -> JobFolder:
        return JobFolder(self.store.home.incoming / secrets.token_hex(8))


@contextmanager
def _removed_on_failure(upload: JobFolder) -> Iterator[None]:
    try:
        yield
    except BaseException:
        upload.remove()
        raise


def _for_a_job(backbone: str) -> str:
    """A job has another working folder."""
    folder = Path(backbone).expanduser()
    return str(folder.resolve()) if folder.is_dir() else backbone


def _safe_name(given: str) -> str:
    """With nothing that a reader takes for a folder, a pattern, a sheet or an address."""
    name = PurePosixPath(given.replace("\\", "/")).name
    name = "".join(
        each if each.isprintable() and each not in '#*?[]:~"<>|' else "_" for each in name
    )
    name = name.encode()[-LONGEST_FILE_NAME:].decode(errors="ignore").lstrip(". -")
    if not name.lower().endswith(sources.ENDINGS):
        raise InputError(
            f'"{name}" is not a kind of file that can be read. Its name must end in one of: '
            f"{listed(sources.ENDINGS, 18)}."
        )
    return name
