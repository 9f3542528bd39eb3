"""Where jobs are taken in, for the API and the page alike. Nothing unchecked reaches the queue."""

import hashlib
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from topwork.finetune.core.errors import InputError, listed
from topwork.finetune.models import model_folder
from topwork.service import loading, run_folder
from topwork.service.server import uploads, validation
from topwork.service.server.home import RUN, JobFolder
from topwork.service.server.jobs import ACTIVE, HTTPError, Job, Kind
from topwork.service.server.settings import Serving
from topwork.service.server.store import Store

FIRST_MODEL = "default"
MANIFESTS = f"{run_folder.MODELS}/*/{model_folder.MANIFEST}"


class JobService:
    def __init__(self, store: Store, serving: Serving) -> None:
        self.store, self._serving = store, serving
        paths = [path.expanduser().resolve() for path in serving.model]
        self.given_models = {path.name: path for path in paths}
        if len(self.given_models) < len(paths):
            raise InputError("Two --model folders have the same name. Rename one.")

    def submit(
        self,
        kind: Kind,
        files: uploads.Files,
        options: Mapping[str, Any],
        model: str | None = None,
        key: str | None = None,
    ) -> Job:
        if kind == "predict" and len(files) > 1:
            raise InputError("A predict job takes data, and no other file.")
        terms, upload = self._terms(kind, options, model), uploads.save(self.store.home, files)
        with uploads.removed_on_failure(upload):
            return self._accept(upload, terms, key)

    def start(self, upload: JobFolder, options: Mapping[str, Any]) -> Job:
        return self._accept(upload, self._terms("compare", options, None), None)

    def retry(self, name: str) -> Job:
        """As a new job, which goes on from what the old one had done."""
        if (status := self.store.job(name).status) not in ("failed", "cancelled"):
            raise HTTPError(
                409, f"Only a failed or cancelled job can be retried. This is {status}."
            )
        old, upload = self.store.home.job(name), uploads.new_folder(self.store.home)
        terms = self._terms((order := old.order()).kind, order.options, order.model)
        self._check_room()
        with uploads.removed_on_failure(upload):
            shutil.copytree(old.input, upload.input)
            with suppress(shutil.Error):  # Its process may still be ending. What is lost is redone.
                skipped = shutil.ignore_patterns(old.input.name, "*.partial")
                shutil.copytree(old.path, upload.path, ignore=skipped, dirs_exist_ok=True)
            upload.log.unlink(missing_ok=True)
            return self._accept(upload, terms, None)

    def delete(self, name: str) -> None:
        if (status := self.store.job(name).status) in ACTIVE:
            raise HTTPError(409, f"This job is {status}. Cancel it first.")
        others = self.store.in_state(*ACTIVE)
        if users := [each for each in others if self.store.home.job(each).order().model == name]:
            raise HTTPError(
                409, f"Job {users[0]} needs this job's model. Wait for it, or cancel it."
            )
        self.store.delete(name)

    def run_of(self, name: str) -> Path:
        if self.store.job(name).kind == "predict":
            raise HTTPError(404, f"Job {name} labels rows, so it has no report and no model.")
        return self.store.result(name) / RUN

    def model_of(self, name: str, method: str | None = None) -> Path:
        """The folder of a job's model, or of one that the operator gave."""
        given = self.given_models
        first = next(iter(given.values()), None) if name == FIRST_MODEL else None
        source = given.get(name) or first or self.run_of(name)
        if not method:
            return loading.model_folder_of(source)
        models = {path.parent.name: path.parent for path in source.glob(MANIFESTS)}
        if method not in models:
            raise HTTPError(404, f"{name} has no such model. It has: {listed(sorted(models), 20)}.")
        return models[method]

    def _terms(self, kind: Kind, options: Mapping[str, Any], model: str | None) -> dict[str, Any]:
        """What an order holds beside its files, once it is seen to be sound."""
        if (kind == "predict") != bool(model):
            raise InputError("Give model, the id of a finished job, with predict and only with it.")
        if not model:
            allowed = self._serving.allow
            return {"kind": kind, "options": validation.to_train(kind, dict(options), allowed)}
        checked = validation.to_predict(options)
        folder, home = self.model_of(model, checked.method), self.store.home.path
        return {
            "kind": kind,
            "options": checked.model_dump(mode="json", exclude_unset=True),
            "model": model,
            "model_folder": str(folder.relative_to(home) if home in folder.parents else folder),
        }

    def _accept(self, upload: JobFolder, terms: dict[str, Any], key: str | None) -> Job:
        order = upload.order().model_copy(update=terms)
        upload.order_file.write_text(order.model_dump_json(indent=2), encoding="utf-8")
        name = hashlib.sha256(key.encode()).hexdigest()[:16] if key else upload.path.name
        folder = self.store.home.job(name)
        with self.store.home.lock():
            if self.store.status(name):
                upload.remove()
                if folder.order() != order:
                    raise HTTPError(409, "This Idempotency-Key was used for a different job.")
            else:
                self._check_room()
                folder.remove()  # Of a submission that was cut off, or of a job that was deleted.
                upload.path.rename(folder.path)
                self.store.enqueue("job", name)
        return self.store.job(name)

    def _check_room(self) -> None:
        if len(self.store.in_state("queued")) >= self._serving.queue_length:
            raise HTTPError(429, f"{self._serving.queue_length} jobs are waiting. Try later.")
