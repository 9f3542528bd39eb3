import pytest

import topwork
from topwork.finetune.data.readers import files, sources

FOREIGN = {
    "cp1251": "моя карта не пришла",
    "cp1253": "η κάρτα μου δεν ήρθε",
    "shift_jis": "こんにちは",
    "cp932": "カードがまだ届きません",
}


def written(folder, texts, encoding):
    rows = (f"{text},{number % 2}" for number, text in enumerate(texts))
    (folder / "data.csv").write_bytes("\n".join(["text,label", *rows]).encode(encoding))
    return folder / "data.csv"


@pytest.mark.parametrize("plain_rows", [0, 2_000])
@pytest.mark.parametrize("encoding", FOREIGN)
def test_another_alphabet_is_refused_until_its_encoding_is_given(tmp_path, encoding, plain_rows):
    texts = ["plain words"] * plain_rows + [FOREIGN[encoding]] + ["more words"] * plain_rows
    path = written(tmp_path, texts, encoding)
    with pytest.raises(topwork.InputError, match=f"line {plain_rows + 2} .*--encoding"):
        sources.read(path, ["label"])
    assert sources.read(path, ["label"], encoding).table["text"].to_pylist() == texts


@pytest.mark.parametrize("rows", [1, 500])
@pytest.mark.parametrize("text", ["é", "£5 €6 ½ 20°", "Ääniä hääyö", "Größe für Müller"])
def test_western_text_is_read_however_many_accents_it_has(tmp_path, text, rows):
    path = written(tmp_path, [text] * rows, "cp1252")
    assert sources.read(path, ["label"]).table["text"].to_pylist() == [text] * rows


def test_windows_1252_that_begins_after_the_sample_needs_the_option(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "BYTES_SAMPLED", 100)
    path = written(tmp_path, ["plain words"] * 50 + ["café"], "cp1252")
    with pytest.raises(topwork.InputError, match=r"line 52 .*--encoding"):
        sources.read(path, ["label"])
    assert sources.read(path, ["label"], "cp1252").table["text"][-1].as_py() == "café"


def test_the_encoding_is_an_option_of_training_and_of_prediction(train, tmp_path):
    texts = [f"{FOREIGN['cp1251']} {'да' if n % 2 else 'нет'} {n}" for n in range(40)]
    path = written(tmp_path, texts, "cp1251")
    run = train(path, methods="constant", encoding="cp1251")
    assert topwork.predict(run, path, encoding="cp1251", keep="text")["text"].to_pylist() == texts
    for unknown in "cp9999", "base64":
        with pytest.raises(topwork.InputError, match="give a text encoding"):
            train(path, encoding=unknown)
        with pytest.raises(topwork.InputError, match="give a text encoding"):
            topwork.predict(run, path, encoding=unknown)
