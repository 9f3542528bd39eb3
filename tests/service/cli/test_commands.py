import csv
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests import samples
from topwork import InputError, Recipe
from topwork.service import run_folder
from topwork.service.cli import main
from topwork.service.evaluation import verdict

EXAMPLES = Path(__file__).parents[3] / "examples"
QUICK = "--methods linear --tokenizer gpt2"


@pytest.fixture
def topwork(tmp_path, monkeypatch, capsys):
    """Run a command in a folder that holds data.csv, and return its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    samples.texts().to_pandas().to_csv("data.csv", index=False)

    def command(words, *more):
        capsys.readouterr()
        status = main([*words.split(), *map(str, more)])
        return status, *capsys.readouterr()

    return command


def names_in(folder="."):
    return sorted(path.name for path in Path(folder).iterdir())


def rows_of(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_the_demo_tells_the_whole_story_and_labels_new_tickets(topwork):
    status, out, err = topwork(
        f"compare --label team --out run --epochs 1 --backbone {samples.MINILM}",
        EXAMPLES / "tickets.csv",
    )
    assert status == 0
    assert "opened (date), channel (category), message (text), team (label)" in out
    assert "180 train, 60 validation, 60 test" in out
    assert "Next: topwork predict run " in out
    assert "full: " in err
    results = json.loads(Path("run/results.json").read_text())
    assert results["format"] == 2
    assert results["versions"].keys() >= {"topwork", "torch", "transformers"}
    assert results["differences"].keys() == {"pretraining", "fine-tuning"}
    assert all(sentence in out for sentence in results["verdict"])
    for name, method in results["methods"].items():
        assert f"{method['test']['accuracy']['value']:.1%}" in out
        assert method["model"] == f"models/{name}"

    assert topwork("predict run --out new.csv", EXAMPLES / "new_tickets.csv")[0] == 0
    teams = "delivery faulty_product subscription account returns"
    first, *others = (row["prediction"] for row in rows_of("new.csv"))
    assert first in ("billing", "returns")  # Money taken twice is about even odds between these.
    assert others == teams.split()


def test_a_dry_run_shows_the_plan_and_writes_nothing(topwork):
    status, out, _ = topwork("compare data.csv --dry-run --test-share 0.5")
    assert (status, names_in()) == (0, ["data.csv"])
    assert "45 test" in out


def test_flags_win_over_the_config_file(topwork):
    Path("a.toml").write_text('seed = 3\ntest-share = 0.5\ntokenizer = "gpt2"')
    assert topwork("fit data.csv --method linear --config a.toml --seed 4")[0] == 0
    results = json.loads(Path("runs/data/results.json").read_text())
    assert (results["seed"], results["rows"]["test"], [*results["methods"]]) == (4, 45, ["linear"])


@pytest.mark.parametrize(
    ("arguments", "mentions"),
    [
        ("date.csv", ["date.csv does not exist", '"data.csv"']),
        ("data.csv --label lable", ['no column "lable"', 'Did you mean "label"', "text, label"]),
        ("data.csv --test missing.csv", ["missing.csv"]),
        ("data.csv --methods prob", ['"prob"', '"probe"']),
        ("data.csv --metric auc", ["auc", "macro_f1"]),
        ("data.csv --tokenizer gtp", ['"gtp"', "o200k_base"]),
        ("data.csv --backbone no/such/model", ["no/such/model", "spelling"]),
        ("data.csv --backbone facebook/dinov2-small", ["dinov2-small", "--backbone"]),
        (f"data.csv --backbone {samples.MINILM} --top-blocks 7", ["only 6 blocks"]),
        (
            "data.csv --epochs 0 --test-share 2",
            ["--epochs cannot be 0", "--test-share cannot be 2"],
        ),
        ("data.csv --test-share 0.6 --validation-share 0.5", ["no rows to train on"]),
        ("data.csv --epoks 3", ["--epoks"]),
        ("data.csv --config data.csv", ["TOML"]),
        ("data.csv --out .", ["not a run", "data.csv"]),
        ("data.csv --out . --overwrite", ["not a run"]),
        ("data.csv --out data.csv", ["is a file"]),
        ("data.csv --out data.csv/run", ["cannot be written"]),
    ],
)
def test_bad_input_gets_one_message_and_status_2_and_changes_nothing(topwork, arguments, mentions):
    status, _, err = topwork(f"compare {arguments}")
    assert (status, names_in()) == (2, ["data.csv"])
    assert err.count("Error: ") == 1
    assert [words for words in mentions if words not in err] == []


def test_no_network_is_told_apart_from_an_unknown_name(topwork, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hub = {
            "HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}",
            "HF_HUB_CACHE": "cache",
        }
        command = [sys.executable, "-m", "topwork", "compare", "data.csv"]
        done = subprocess.run(command, env=os.environ | hub, capture_output=True, text=True)
    assert done.returncode == 2
    assert len(done.stderr.splitlines()) == 1
    assert "Check the network" in done.stderr


def test_a_finished_run_is_replaced_only_on_request_and_only_by_a_finished_one(
    topwork, monkeypatch
):
    assert topwork("compare data.csv --out run --methods knn --tokenizer gpt2")[0] == 0
    Path("run/notes.txt").write_text("mine")
    before = Path("run/results.json").read_text()
    status, _, err = topwork(f"compare data.csv --out run {QUICK}")
    assert status == 2
    assert "--overwrite" in err

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(verdict, "sentences", interrupt)
        assert topwork(f"compare data.csv --out run --overwrite {QUICK}")[0] == 130
    assert Path("run/results.json").read_text() == before
    assert names_in("run/models") == ["knn", "refit"]

    assert topwork(f"compare data.csv --out run --overwrite {QUICK}")[0] == 0
    assert names_in("run/models") == ["linear", "refit"]
    assert names_in("run") == sorted({*run_folder.ENTRIES, "notes.txt"})


def test_another_programs_results_are_never_overwritten(topwork):
    Path("theirs").mkdir()
    Path("theirs/results.json").write_text('{"format": 1}')
    assert topwork(f"compare data.csv --out theirs --overwrite {QUICK}")[0] == 2


def test_two_runs_cannot_write_one_folder(topwork):
    with run_folder.drafting(Path("run"), overwrite=False) as draft:
        assert "Another run" in topwork(f"compare data.csv --out run {QUICK}")[2]
        assert draft.exists()
        for name in run_folder.ENTRIES:
            (draft / name).touch()


def test_users_text_is_printed_as_text(topwork):
    samples.texts(labels=["[bold]a", "b[/]", "\x1b[2Jc"]).to_pandas().to_csv("odd.csv")
    out = topwork("compare odd.csv --dry-run")[1]
    assert "\\x1b[2Jc, [bold]a, b[/]" in out


def test_predictions_follow_the_input_row_for_row(topwork, text_run):
    Path("new.csv").write_text('id;Text;prediction\n007;the bank loan;x\n-1;;y\n=A1;"a\nrose";z\n')
    model = text_run.folder / "models" / "linear"
    for ending in "csv", "jsonl", "parquet":
        status, _, err = topwork(f"predict {model} new.csv --probabilities --out out.{ending}")
        assert status == 0
        assert "line 3" in err
    rows = rows_of("out.csv")
    added = ["prediction", "confidence", "p_garden", "p_money", "p_travel", "error"]
    assert list(rows[0]) == ["id", "Text", "input_prediction", *added]
    assert [(row["id"], row["prediction"], row["error"]) for row in rows] == [
        ("007", "money", ""),
        ("-1", "", "the text is empty"),
        ("'=A1", "garden", ""),
    ]
    assert rows[0]["confidence"] == rows[0]["p_money"]
    exact = pq.read_table("out.parquet").to_pylist()
    assert exact == list(map(json.loads, Path("out.jsonl").read_text().splitlines()))
    assert (exact[2]["id"], exact[2]["Text"], exact[1]["confidence"]) == ("=A1", "a\nrose", None)


def test_a_folder_of_images_is_labelled_by_path(topwork, image_run):
    samples.write_folders(Path("new"), samples.pictures(1, seed=5))
    Path("new/broken.jpg").write_text("no image")
    assert topwork(f"predict {image_run.folder} new --out out.csv")[0] == 0
    rows = {row.pop("path"): row for row in rows_of("out.csv")}
    assert rows.keys() == {path.relative_to("new").as_posix() for path in Path("new").rglob("*.*")}
    assert rows.pop("broken.jpg")["error"] == "it is not an image in a known format"
    assert all(list(row) == ["prediction", "confidence", "error"] for row in rows.values())
    assert all(row["prediction"] in samples.COLOURS for row in rows.values())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("data.csv --out data.csv --overwrite", "the input itself"),
        ("data.csv --out other.csv", "--overwrite"),
        ("data.csv --out out.xls", ".parquet"),
        ("data.csv --out out.csv --keep id", 'no column "id"'),
        ("other.csv --out out.csv", 'no column "text"'),
    ],
)
def test_predict_refuses_what_it_cannot_do_safely(topwork, text_run, arguments, message):
    Path("other.csv").write_text("body,label\na,b\n")
    before = {path: path.read_text() for path in Path().iterdir()}
    status, _, err = topwork(f"predict {text_run.folder}/models/linear {arguments}")
    assert status == 2
    assert message in err
    assert {path: path.read_text() for path in Path().iterdir()} == before


def test_evaluate_scores_labelled_rows_and_names_unknown_labels(topwork, text_run):
    Path("held.csv").write_text("text,truth\nbank loan,money\nrose,garden\nhotel,pets\nferry,\n")
    command = f"evaluate {text_run.folder}/models/linear held.csv --label truth"
    assert "66.7%" in topwork(command)[1]
    answer = json.loads(topwork(f"{command} --json")[1])
    assert (answer["rows"], answer["left_out"]) == (3, 1)
    assert answer["scores"]["accuracy"]["value"] == pytest.approx(2 / 3)
    assert '"pets"' in answer["notices"][1]


def test_help_lists_every_option_without_importing_anything_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "topwork", "compare", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(f"--{name.replace('_', '-')}" in done.stdout for name in Recipe.model_fields)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "cyclopts" in imported
    assert not imported & {"torch", "numpy", "pyarrow", "transformers"}


@pytest.mark.parametrize(
    ("option", "hint"),
    [("--lr=1e-4", "--learning-rate"), ("--fp16", "--precision fp16"), ("--patience", "--epochs")],
)
def test_another_scripts_option_is_answered_with_the_right_one(capsys, option, hint):
    assert main(["compare", "data.csv", option]) == 2
    assert hint in capsys.readouterr().err
    with pytest.raises(InputError, match=hint):
        Recipe.from_options({option.lstrip("-").partition("=")[0]: 1})
