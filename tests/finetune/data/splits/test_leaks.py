import numpy as np

import topwork
from tests import samples


def test_a_leak_at_the_end_of_a_long_note_is_named():
    rng, labels = np.random.default_rng(0), ["kept", "left"] * 60
    words = [*samples.FILLERS, *(word for each in samples.WORDS.values() for word in each)]
    endings = {"kept": "contract renewed", "left": "account closed"}
    notes = [f"{' '.join(rng.choice(words, 400))[:1_400]} {endings[each]}" for each in labels]
    plan = topwork.plan({"age": rng.random(120), "note": notes, "label": labels}, quiet=True)
    assert any(each.startswith('"note" alone predicts the label') for each in plan.notices)
