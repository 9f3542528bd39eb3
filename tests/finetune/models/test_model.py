import io
import json
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image

import topwork
from tests import samples

TEXTS = ["a rose by the hedge", "the bank loan", "my hotel and flight"]


def test_texts_may_come_in_any_container(text_run, tmp_path):
    model = text_run.load("linear")
    frame = pd.DataFrame({"id": [1, 2, 3], "TEXT": TEXTS})
    frame.to_csv(tmp_path / "new.csv")
    forms = [np.array(TEXTS), frame["TEXT"], frame, pa.array(TEXTS), iter(TEXTS), {"text": TEXTS}]
    for form in TEXTS, *forms, frame.to_dict("records"), pa.table(frame), tmp_path / "new.csv":
        assert model.predict(form).tolist() == ["garden", "money", "travel"]
    assert model.predict_proba([]).shape == (0, 3)
    with pytest.raises(topwork.InputError, match="Give a list"):
        model.predict("new.csv")


def test_images_may_be_bytes_paths_pixels_or_pillow_images(image_run, tmp_path):
    file = samples.pictures(1)["image"][0].as_py()
    (tmp_path / "a.png").write_bytes(file)
    image = Image.open(io.BytesIO(file))
    forms = [file, tmp_path / "a.png", str(tmp_path / "a.png"), image, np.asarray(image)]
    probabilities = image_run.load("linear").predict_proba(forms)
    np.testing.assert_allclose(probabilities, probabilities[[0] * 5], atol=1e-6)
    assert topwork.predict(image_run, tmp_path / "a.png")["path"].to_pylist() == ["a.png"]


def test_pixels_that_are_not_a_list_of_images_are_refused(image_run):
    model, pixels = image_run.load("linear"), np.zeros((20, 30, 3), np.uint8)
    for wrong in pixels, [pixels / 255], [pixels.transpose(2, 0, 1)]:
        with pytest.raises(topwork.InputError):
            model.predict(wrong)
    assert len(model.predict(np.stack([pixels[..., :1]] * 2))) == 2


@pytest.mark.parametrize("method", ["knn", "full"])
def test_an_unreadable_row_keeps_its_place_and_gets_no_prediction(text_run, method):
    model = text_run.load(method)
    with pytest.warns(UserWarning, match="2 rows: the text is empty"):
        predicted = model.predict([None, TEXTS[0], "  ", TEXTS[1]])
    assert predicted.tolist() == [None, model.predict(TEXTS)[0], None, model.predict(TEXTS)[1]]


@pytest.fixture
def copied(text_run, tmp_path):
    return shutil.copytree(text_run.folder / "models" / "probe", tmp_path / "model")


@pytest.mark.parametrize(
    "name", ["head.safetensors", "text-backbone/model.safetensors", "tokenizer.json"]
)
def test_a_model_with_a_damaged_file_is_refused(copied, name):
    (copied / name).write_bytes((copied / name).read_bytes()[:-4] + b"oops")
    with pytest.raises(topwork.InputError, match=f"damaged \\({name}"):
        topwork.load(copied)


def test_a_model_from_a_newer_format_is_refused(copied):
    manifest = json.loads((copied / "model.json").read_text())
    (copied / "model.json").write_text(json.dumps(manifest | {"format": 99}))
    with pytest.raises(topwork.InputError, match="Upgrade Topwork"):
        topwork.load(copied)
