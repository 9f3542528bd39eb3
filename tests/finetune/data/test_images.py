import os
import shutil
import sys
import zipfile

import numpy as np
import pytest
from PIL import ExifTags, Image

import topwork
from tests import samples
from topwork.finetune.data import images
from topwork.finetune.data.readers import sources
from topwork.finetune.features.preparation import prepare


def seen(image, format="PNG", **options):
    return images.decode(samples.encoded(image, format, **options), 8)


@pytest.mark.parametrize(
    ("image", "format", "colour"),
    [
        (Image.new("I;16", (8, 8), 100 * 257), "PNG", (100, 100, 100)),
        (Image.new("F", (8, 8), 0.2), "TIFF", (51, 51, 51)),
        (Image.new("1", (8, 8), 1), "BMP", (255, 255, 255)),
        (Image.new("RGBA", (8, 8), (0, 0, 0, 0)), "PNG", (255, 255, 255)),
        (Image.new("LA", (8, 8), (0, 128)), "PNG", (127, 127, 127)),
        (Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG", (255, 0, 0)),
        (Image.new("RGB", (300, 2), "blue").convert("P"), "GIF", (0, 0, 255)),
    ],
)
def test_an_image_is_what_a_viewer_shows_on_a_white_page(image, format, colour):
    np.testing.assert_allclose(seen(image, format), np.broadcast_to(colour, (8, 8, 3)), atol=2)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_a_photo_stored_sideways_is_turned_upright(format):
    upright = Image.linear_gradient("L").convert("RGB")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    stored = upright.transpose(Image.Transpose.ROTATE_90)
    np.testing.assert_allclose(seen(stored, format, exif=exif), seen(upright), atol=4)


def planned(data, **options):
    return topwork.plan(data, quiet=True, **options)


@pytest.fixture
def folder(tmp_path):
    return samples.write_folders(tmp_path / "photos", samples.pictures(10))


def test_a_zip_reads_like_its_folder_even_with_a_wrapper_and_clutter(folder, tmp_path):
    expected = planned(folder).data.fingerprint
    for clutter in ".DS_Store", "red/Thumbs.db", "red/.ipynb_checkpoints/a.png", "README.md":
        (folder / clutter).parent.mkdir(exist_ok=True)
        (folder / clutter).write_text("clutter")
    archive = shutil.make_archive(tmp_path / "photos", "zip", tmp_path, "photos")
    with zipfile.ZipFile(archive, "a") as file:
        file.writestr("__MACOSX/photos/red/._1.png", "clutter")
    for plan in planned(folder), planned(archive):
        assert (plan.data.fingerprint, plan.notices) == (expected, [])


def test_split_folders_are_used_as_given(tmp_path):
    for seed, (name, each) in enumerate({"Train": 8, "val": 2, "test": 3}.items()):
        samples.write_folders(tmp_path / name, samples.pictures(each, seed))
    shutil.rmtree(tmp_path / "val" / "blue")
    plan = planned(tmp_path)
    assert (plan.rows.train, plan.rows.validation, plan.rows.test) == (24, 4, 9)
    assert plan.notices == ['Scored, but with no validation rows to choose by: "blue".']


def test_splits_with_unknown_names_are_not_taken_for_classes(tmp_path):
    for name in "seg_train", "seg_test":
        samples.write_folders(tmp_path / name, samples.pictures(5))
    with pytest.raises(topwork.InputError, match="look like splits"):
        planned(tmp_path)


def test_a_class_may_be_called_train_and_have_folders_inside(folder):
    (folder / "train").mkdir()
    (folder / "red").rename(folder / "train" / "steam")
    assert planned(folder).task.classes == ["blue", "green", "train"]


def test_unreadable_images_and_empty_folders_are_named(folder):
    whole = samples.encoded(Image.effect_noise((64, 64), 50), "JPEG")
    (folder / "red" / "cut.jpg").write_bytes(whole[: len(whole) // 2])
    (folder / "red" / "empty.png").touch()
    (folder / "amber").mkdir()
    plan = planned(folder)
    assert (plan.task.classes, plan.rows.left_out) == (["blue", "green", "red"], 2)
    assert '"amber"' in plan.notices[0]
    assert "red/cut.jpg, red/empty.png" in plan.notices[1]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_file_name_need_not_be_valid_unicode(folder):
    next((folder / "red").iterdir()).rename(folder / "red" / os.fsdecode(b"caf\xe9.png"))
    assert planned(folder).rows.left_out == 0
    assert "red/caf\\xe9.png" in sources.read(folder).table["path"].to_pylist()


def listing(folder, spell=lambda path: path.as_posix()):
    files = sorted(path.relative_to(folder) for path in folder.glob("*/*"))
    return "file,label\n" + "".join(f"{spell(file)},{file.parent}\n" for file in files)


@pytest.mark.parametrize("spell", [lambda p: p, lambda p: f"photos\\{p.parent}\\{p.name}"])
def test_a_table_of_paths_reads_like_the_folder(folder, tmp_path, spell):
    (tmp_path / "list.csv").write_text(listing(folder, spell))
    plan = planned(tmp_path / "list.csv")
    assert plan.data.columns["file"] == "image"
    assert plan.data.fingerprint == planned(folder).data.fingerprint


def test_paths_that_lead_nowhere_or_to_two_places_are_never_learnt_from_as_text(folder, tmp_path):
    (tmp_path / "list.csv").write_text(listing(folder, lambda path: f"gone/{path}"))
    with pytest.raises(topwork.InputError, match="images that are not there"):
        planned(tmp_path / "list.csv")
    shutil.copytree(folder, tmp_path / "others")
    (tmp_path / "list.csv").write_text(listing(folder))
    with pytest.raises(topwork.InputError, match=r"others.*photos"):
        planned(tmp_path / "list.csv")


def test_a_pattern_keeps_the_photos_of_one_object_together(folder):
    for number, file in enumerate(sorted(folder.glob("*/*"))):
        file.rename(file.with_name(f"object{number // 2}_view{number % 2}.png"))
    data = prepare(folder, topwork.Recipe(group_pattern=r"(object\d+)_"))
    sides = [{data.examples.place(row).split("_")[0] for row in rows} for rows in data.split]
    assert all(sides)
    assert sum(map(len, sides)) == 15
    for pattern, message in ("thing", "matches no path"), ("(", "not a regular expression"):
        with pytest.raises(topwork.InputError, match=message):
            planned(folder, group_pattern=pattern)


def test_a_tar_of_images_reads_like_its_folder(folder, tmp_path):
    archive = shutil.make_archive(tmp_path / "photos", "gztar", tmp_path, "photos")
    assert planned(archive).data.fingerprint == planned(folder).data.fingerprint


def test_images_with_no_class_folders_can_be_read_but_not_trained_on(folder):
    assert len(sources.read(folder / "red")) == 10
    with pytest.raises(topwork.InputError, match="folder named after its class"):
        planned(folder / "red")
