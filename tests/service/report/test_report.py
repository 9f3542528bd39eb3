import html
import re
import shlex
import shutil

import numpy as np
import pytest
from markdown_it import MarkdownIt

import topwork
from tests import samples
from topwork.service.cli import main
from topwork.service.evaluation import pairing
from topwork.service.report import markup, of_classes, of_run
from topwork.service.report.document import Answer, Document

ODD = ["<script>alert(1)</script> | *a* $x^2$", "退款 [b](c) &amp;", "مرحبا `d` \\"]
ODD_TEXT = '<img src="x"> **bold** $1$'


@pytest.fixture
def odd_run(train):
    data = samples.noisy(samples.texts(60, labels=ODD), 0.3).to_pydict()
    data["text"] = [f"{ODD_TEXT} {text}" for text in data["text"]]
    return train(data, methods="linear,probe")


def opened(browser, file):
    """On a phone, with every fold open. It must raise no error, fetch nothing and fit the width."""
    page, troubles = browser.new_page(viewport={"width": 375, "height": 700}), []
    page.on("console", lambda message: troubles.append(message.text))
    page.on("pageerror", troubles.append)
    page.on(
        "request", lambda request: request.is_navigation_request() or troubles.append(request.url)
    )
    page.goto(file.as_uri())
    for summary in page.locator("details:not([open]) > summary").element_handles():
        summary.click()
    assert troubles == []
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    return page


def test_a_text_report_answers_four_questions_in_order(browser, text_run):
    page = opened(browser, text_run.folder / "report.html")
    asked = page.locator(".answers h2").all_text_contents()
    assert [question.split()[0] for question in asked] == ["Which", "Was", "Can", "What"]
    titles = page.locator("h3").all_text_contents()
    for title in (
        "Score against size",
        "full: loss",
        "knn: the search",
        "Reliability",
        "Confusion matrix",
        "Raw features",
    ):
        assert title in titles
    for name, method in text_run.results.scored.items():
        row = page.locator("table").first.locator("tr", has=page.get_by_text(name, exact=True))
        assert f"{method.test['accuracy'].value:.1%}" in row.inner_text()


def test_an_image_report_shows_its_mistakes(browser, image_run):
    pictures = opened(browser, image_run.folder / "report.html").locator(".card img")
    assert set(pictures.evaluate_all("all => all.map(each => each.naturalWidth)")) == {128}


def test_a_quantitys_report_plots_its_residuals(browser, train):
    run = train(
        samples.houses(),
        label="price",
        methods="linear,knn",
        repeats=2,
        learning_curve=True,
        slice="town",
    )
    titles = opened(browser, run.folder / "report.html").locator("h3").all_text_contents()
    assert {
        "price: residuals",
        "price: the 90% intervals",
        "Score by rows",
        "linear, by town",
    } <= set(titles)


def test_users_words_appear_as_typed_on_the_page_and_in_its_plots(browser, odd_run):
    page = opened(browser, odd_run.folder / "report.html")
    assert set(ODD) <= set(page.locator(".legend bdi").all_text_contents())
    assert set(ODD) <= set(page.locator(".heat th").all_text_contents())
    assert page.locator(".card dd").first.text_content().startswith(ODD_TEXT)
    assert page.locator("script, img").count() == 0


def test_users_words_appear_as_typed_in_markdown(odd_run):
    rendered = MarkdownIt().enable("table").render((odd_run.folder / "report.md").read_text())
    cells = [html.unescape(cell) for cell in re.findall(r"<td[^>]*>([^<]*)</td>", rendered)]
    assert set(ODD) <= set(cells)
    assert html.escape(ODD_TEXT) in rendered
    assert not re.search("<(script|img|em|a)[ >]", rendered)


def test_a_moved_run_gives_the_same_report_again(text_run, tmp_path):
    moved = shutil.copytree(
        text_run.folder, tmp_path / "run", ignore=shutil.ignore_patterns("report.*", "models")
    )
    assert main(["report", str(moved)]) == 0
    for name in "report.html", "report.md":
        assert (moved / name).read_text() == (text_run.folder / name).read_text()
    assert main(["report", str(moved), "--out", str(moved / "report.md")]) == 2
    assert main(["report", str(tmp_path)]) == 2


def test_no_examples_keeps_cells_out_of_the_report_and_no_model_card_has_any(train, tmp_path):
    data = samples.noisy(samples.texts(), 0.3).to_pydict()
    data["text"] = [f"{text} SECRET" for text in data["text"]]
    data["paid"] = ['a "big" SECRET', *np.arange(89) / 7]
    shown, hidden = (train(data, methods="knn,svm", no_examples=flag) for flag in (False, True))
    assert "SECRET" in (shown.folder / "report.md").read_text()
    remade = topwork.report(shown, out=tmp_path / "again.html", no_examples=True)
    for file in remade, *hidden.folder.glob("report.*"), hidden.folder / "suspects.csv":
        assert "SECRET" not in file.read_text()
    for name in "knn", "svm":
        card = (shown.folder / "models" / name / "README.md").read_text()
        assert "holds the features" in card
        assert "SECRET" not in card


def test_runs_are_paired_where_they_share_test_rows(browser, train, tmp_path):
    options = {"label": "price", "methods": "linear", "random_split": True}
    whole = train(samples.houses(), **options)
    less = train(samples.houses(), ignore="town", **options)
    other = train(samples.houses(seed=1), **options)
    page = opened(browser, topwork.report(less, whole, other, out=tmp_path / "runs.html"))
    gain = (
        whole.results.scored["linear"].test["r2"].value
        - less.results.scored["linear"].test["r2"].value
    )
    said = page.locator(".answers").inner_text()
    assert f"{whole.folder} is better: {whole.folder} gains {gain:.3f}" in said
    assert said.count("have no test rows") == 2


def test_equal_rows_are_all_paired(train):
    data = {"colour": [*"ab"] * 300, "size": [*"sml"] * 200, "label": [*"ppqqq"] * 120}
    first, second = (train(data, methods=method).folder for method in ("linear", "knn"))
    assert pairing.between(first, second).rows == 120


def test_the_command_in_a_report_repeats_the_run(train, tmp_path):
    file = tmp_path / "my houses.csv"
    samples.houses().to_pandas().to_csv(file, index=False)
    run = train(file, label="price", methods="linear,mlp", bounds="-5,", ignore="town", seed=4)
    assert (
        main([*shlex.split(of_run.command(run.results))[1:], "--out", str(tmp_path / "again")]) == 0
    )
    assert (
        topwork.load(tmp_path / "again").predict(file).tolist() == run.load().predict(file).tolist()
    )


def test_a_thousand_classes_make_a_small_page(train):
    codes = np.arange(6_000) % 1_000
    data = {
        "x": codes + np.random.default_rng(0).normal(0, 0.4, 6_000),
        "label": [f"class {n}" for n in codes],
    }
    page = train(data, methods="knn", l2=1.0).folder / "report.html"
    assert "Most confused pairs" in page.read_text()
    assert page.stat().st_size < 500_000


def test_the_calibration_error_is_the_mean_gap_over_equal_bins():
    stated = np.linspace(0.5, 1, 30_000)
    happened = np.random.default_rng(0).random(30_000) < stated - 0.1
    points, error = of_classes.reliability(stated, happened, np.ones(30_000))
    assert (len(points), error) == (15, pytest.approx(0.1, abs=0.01))


def test_a_flag_is_set_as_code_and_users_tags_are_not():
    page = markup.as_html(Document("", "", [Answer("", "", ["Try <b> with --repeats 5."])]))
    assert "Try &lt;b&gt; with <code>--repeats</code> 5." in page
