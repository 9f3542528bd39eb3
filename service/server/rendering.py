"""A template becomes a page that can load nothing from elsewhere."""

import secrets

from starlette.responses import HTMLResponse, Response

from topwork.service import wording
from topwork.service.report.markup import templates_of

POLICY = (
    "default-src 'none'; style-src 'nonce-{0}'; script-src 'nonce-{0}'; img-src data:; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_templates = templates_of("topwork.service.server")
_templates.globals["wording"] = wording


def page(template: str, status: int = 200, /, **values: object) -> Response:
    nonce = secrets.token_urlsafe(12)
    text = _templates.get_template(f"{template}.html").render(values, nonce=nonce)
    return HTMLResponse(text, status, {"Content-Security-Policy": POLICY.format(nonce)})
