"""Each of the Hub's refusals, as its own client raises it, gets its own advice."""

import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http, httpx

from tests import samples
from topwork.finetune.core import hub
from topwork.finetune.core.errors import InputError


@pytest.fixture
def answer_with(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))

    def install(handler):
        hooks = {"request": [_http.hf_request_event_hook]}  # It enforces offline mode.
        client = httpx.Client(transport=httpx.MockTransport(handler), event_hooks=hooks)
        huggingface_hub.set_client_factory(lambda: client)

    yield install
    huggingface_hub.set_client_factory(_http.default_client_factory)


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (403, "GatedRepo", "is gated. Accept its terms .* HF_TOKEN"),
        (401, "", "Check the spelling"),
        (404, "RepoNotFound", "Check the spelling"),
        (404, "RevisionNotFound", 'has no revision "v2"'),
        (503, "", "Try again later"),
    ],
)
def test_a_refusal_is_explained(answer_with, status, code, message):
    answer_with(lambda _: httpx.Response(status, headers={"X-Error-Code": code}))
    with pytest.raises(InputError, match=message):
        hub.fetch("some/model@v2", weights=True)


@pytest.mark.parametrize(
    ("is_offline", "message"), [(False, "Check the network"), (True, "download some/model@v2")]
)
def test_no_network_is_told_from_offline_mode(answer_with, monkeypatch, is_offline, message):
    def unreachable(request):
        raise httpx.ConnectError("No route to host")

    answer_with(unreachable)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
    with pytest.raises(InputError, match=message):
        hub.fetch("some/model@v2", weights=True)


def test_a_timeout_of_years_does_not_stop_a_download(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "1500000000")
    huggingface_hub.close_session()  # Only a new connection overflows.
    assert (hub.fetch(samples.MINILM, weights=False) / "config.json").is_file()
