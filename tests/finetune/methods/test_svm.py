import numpy as np
from sklearn.kernel_ridge import KernelRidge

import topwork
from tests import samples
from topwork.finetune.core.trials import Trial
from topwork.finetune.methods import svm
from topwork.finetune.training.fitted import Search


def test_it_is_kernel_ridge_on_all_rows_with_the_share_that_it_chose(train, monkeypatch):
    monkeypatch.setattr(svm, "MAX_ROWS_TO_SEARCH_ON", 50)
    data = samples.noisy(samples.texts(40), 0.3)
    run = train(data, methods="svm", validation=samples.texts(9, 1), test=samples.texts(9, 2))
    head, choice = run.load("svm").network.head, run.results.scored["svm"].choice
    vectors = head.vectors.numpy()
    assert vectors.shape == (len(data), 3 * 64)
    share = vectors[:, 64:].var(0).sum() / vectors.var(0).sum()
    assert abs(share - choice["intermediate"]) < 0.02

    # The rows' last-block features tell which support vector each one became.
    embedded = np.array(topwork.embed(run.load("svm"), data)["embedding"].to_pylist())
    scaled = (embedded - head.scaler.centre[:64].numpy()) / head.scaler.scale[:64].numpy()
    order = np.linalg.norm(vectors[:, None, :64] - scaled, axis=2).argmin(1)
    targets = np.equal.outer(np.array(data["label"])[order], list(samples.WORDS)).astype(float)
    exact = KernelRidge(alpha=choice["penalty"], kernel="rbf", gamma=choice["gamma"] / (3 * 64))
    exact.fit(vectors, targets - targets.mean(0))
    np.testing.assert_allclose(head.weight, exact.dual_coef_, rtol=0.02, atol=0.02)


def test_the_larger_share_is_tried_on_all_rows_even_if_the_sample_chose_against_it(
    train, monkeypatch
):
    def first_is_best(search, choice, result):
        search.trials.append(Trial(choice, result.score, result.loss))
        return len(search.trials) == 1

    monkeypatch.setattr(svm, "MAX_ROWS_TO_SEARCH_ON", 50)
    monkeypatch.setattr(Search, "add", first_is_best)
    results = train(samples.texts(40), methods="svm").results
    on_all = [t.choice for t in results.scored["svm"].trials if "rows" in t.choice]
    assert [each["intermediate"] for each in on_all] == list(svm.INTERMEDIATE_SHARES)
    assert {each["rows"] for each in on_all} == {results.rows.train}
