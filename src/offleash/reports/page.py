"""A report is one HTML file, made of sections, that loads nothing from outside."""

import base64
import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from offleash.errors import OffleashError
from offleash.records.config import RunConfig
from offleash.records.files import explaining_disk_errors, replacing
from offleash.reports.charts import Chart
from offleash.reports.terminal import TextTable

_OUR_HEAD = re.compile('<link rel="icon" href="data:,">\\s*<title>[^<]* · Offleash</title>'.encode())


if TYPE_CHECKING:
    from offleash.audits.comparison import Audit


@dataclass(frozen=True)
class RunData:
    config: RunConfig
    metrics: Sequence[Mapping[str, Any]]
    audit: "Audit | None"
    greedy: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """Each set's accuracy at temperature 0, before and after."""


@dataclass(frozen=True)
class Section:
    """A template, with the values that fill it."""

    name: str
    """Names the section's anchor, and its template unless `template` does."""
    title: str
    values: Mapping[str, Any]
    template: str | None = None
    leads: bool = False
    """A method's section comes after the learning curves, unless it leads."""


def chart_section(
    name: str,
    title: str,
    about: str,
    charts: Iterable[Chart | None],
    table: TextTable | None = None,
    *,
    leads: bool = False,
) -> Section:
    values = {"about": about, "charts": list(filter(None, charts)), "table": table}
    return Section(name, title, values, "charts", leads)


def check_page_name(path: Path) -> None:
    """Refuse a path at which a page would replace anything but an earlier page of Offleash's."""
    path = path.expanduser()
    if path.suffix.lower() not in (".html", ".htm"):
        raise OffleashError(f"Give --html a name that ends in .html, not {path}.")
    with explaining_disk_errors(path):
        if path.exists() and not _may_be_replaced(path):
            raise OffleashError(
                f"{path} exists, and Offleash did not write it. Move it, or give --html another name."
            )


def _may_be_replaced(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(2**16)
    return not start or _OUR_HEAD.search(start) is not None


def write_page(
    path: Path, title: str, subtitle: str, sections: Iterable[Section | None], *, live: bool = False
) -> None:
    """A `live` page will be written again, so it has the browser reload it."""
    check_page_name(path)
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
        live=live,
        sections=[section for section in sections if section],
        style=Markup(style),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    with explaining_disk_errors(path), replacing(path) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")
