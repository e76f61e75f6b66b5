"""Put the page together as one HTML document, which may run its own scripts and load nothing else."""

import base64
import hashlib
import json
from importlib.resources import files
from typing import Any

_SCRIPTS = ("elements", "data", "charts", "curves", "lists", "episode", "main")


def document(answers: Any = None) -> bytes:
    """Return the page. With `answers`, it holds all that it shows, and asks no server."""
    page = files("isograd.viewer") / "page"
    plotly = (files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8")
    own = "\n".join((page / f"{name}.js").read_text(encoding="utf-8") for name in _SCRIPTS)
    scripts = [plotly, f'"use strict";\n{own}']
    hashes = [f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'" for text in scripts]
    connections = "'self'" if answers is None else "'none'"
    policy = f"default-src 'none'; script-src {' '.join(hashes)}; style-src 'unsafe-inline'; connect-src {connections}"
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>isograd view</title>',
        f'<meta http-equiv="Content-Security-Policy" content="{policy}; img-src data:">',
        '<meta name="referrer" content="no-referrer"><link rel="icon" href="data:,">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<style>{(page / 'style.css').read_text(encoding='utf-8')}</style><body>",
        # With no < in it, no text of a run can end this element.
        '<script id="answers" type="application/json">' + json.dumps(answers).replace("<", "\\u003c") + "</script>",
        *(f"<script>{text}</script>" for text in scripts),
    ]
    return "\n".join(parts).encode()
