"""A template becomes a page that can load nothing from elsewhere."""

import secrets
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from starlette.responses import HTMLResponse, Response

from topwork.service import wording

POLICY = (
    "default-src 'none'; style-src 'nonce-{0}'; script-src 'nonce-{0}'; img-src data:; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_templates = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals["wording"] = wording


def page(template: str, status: int = 200, /, **values: object) -> Response:
    nonce = secrets.token_urlsafe(12)
    text = _templates.get_template(f"{template}.html").render(values, nonce=nonce)
    return HTMLResponse(text, status, {"Content-Security-Policy": POLICY.format(nonce)})
