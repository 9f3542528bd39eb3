import asyncio
import shutil

import pytest

import topwork
from tests import samples
from topwork.finetune.backbones.hardware import Hardware
from topwork.service.server import batching
from topwork.service.server.batching import PredictRequest
from topwork.service.server.jobs import HTTPError
from topwork.service.server.model_cache import MEMORY_OVER_FILES, ModelCache
from topwork.service.server.online import Online

CPU = Hardware.choose("cpu", "fp32")
HOUSE = {"area": 100, "town": "Bath", "sold": "2024-03-01"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    out = tmp_path_factory.mktemp("houses")
    topwork.fit(samples.houses(), label="price", method="linear", out=out, quiet=True)
    return out / "models/linear"


def test_overload_is_refused_and_the_rest_are_answered(folder):
    async def flood():
        online = Online(ModelCache(lambda *_: folder, CPU, 2**30))
        asked = (online.predict(("m", None), [HOUSE] * 1000, probabilities=False) for _ in range(6))
        return await asyncio.gather(*asked, return_exceptions=True), online.waiting_rows

    answers, left = asyncio.run(flood())
    statuses = [each.status if isinstance(each, HTTPError) else len(each) for each in answers]
    assert (statuses, left) == ([1000] * 4 + [429] * 2, 0)


def test_one_clients_dates_do_not_settle_anothers(folder):
    model = topwork.load(folder)
    dates = "01/02/2024", "25/02/2024", "26/02/2024", "half of \ud83d"
    batch = [PredictRequest([HOUSE | {"sold": date}], False) for date in dates]
    unclear, clear, _, unreadable = batching.answer(model, batch)
    assert "could have the day or the month first" in unclear[0]["error"]
    assert clear[0]["prediction"] == pytest.approx(model.predict([HOUSE | {"sold": "2024-02-25"}]))
    assert unreadable[0]["error"] == '"sold" is not a date'


def test_the_model_used_longest_ago_makes_room(folder, tmp_path):
    for name in "abc":
        shutil.copytree(folder, tmp_path / name)
    size = MEMORY_OVER_FILES * sum(file.stat().st_size for file in folder.iterdir())

    async def use(names, room):
        models = ModelCache(lambda name, _: tmp_path / name, CPU, room)
        return [await models.get((name, None)) for name in names]

    a, b, a_again, _, a_still, b_anew = asyncio.run(use("abacab", 2.5 * size))
    assert a is a_again is a_still
    assert b is not b_anew
    with pytest.raises(topwork.InputError, match="model-gib"):
        asyncio.run(use("a", size / 2))
