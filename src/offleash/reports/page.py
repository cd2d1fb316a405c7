"""The report: one HTML file, made of sections, that asks for nothing from outside."""

import base64
import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from offleash.errors import OffleashError
from offleash.records.files import explaining_disk_errors, replacing


@dataclass(frozen=True)
class Section:
    name: str
    """Of its template and its anchor."""
    title: str
    values: Mapping[str, Any]


def check_page_name(path: Path) -> None:
    """A slip of the hand must not write a page over a file of samples."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise OffleashError(f"Give --html a name that ends in .html, not {path}.")


def write_page(path: Path, title: str, subtitle: str, sections: Iterable[Section | None]) -> None:
    environment = Environment(
        loader=PackageLoader("offleash.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    style, script = (
        (files("offleash.reports") / "templates" / name).read_text(encoding="utf-8")
        for name in ("style.css", "browser.js")
    )
    page = environment.get_template("page.html").render(
        title=title,
        subtitle=subtitle,
        sections=[section for section in sections if section],
        style=Markup(style),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    with explaining_disk_errors(path), replacing(path) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")
