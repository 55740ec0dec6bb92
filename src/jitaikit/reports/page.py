"""The document model of a report, and its rendering as one self-contained HTML file."""

import base64
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from itertools import groupby
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape
from matplotlib.figure import Figure

from jitaikit.reports.formatting import Card
from jitaikit.reports.style import SvgImage, render_svg
from jitaikit.version import __version__


@dataclass(frozen=True)
class SortableTable:
    """A table that the reader can sort by any column.

    Parameters
    ----------
    frame : DataFrame
        Table contents. The index is not rendered. Two column levels give two header rows.
    caption : str, default ""
        Text below the table.
    formats : mapping of str to str or callable, optional
        Number format by column name: a format specification such as ".2f", or a function.
    """

    frame: pd.DataFrame
    caption: str = ""
    formats: Mapping[str, str | Callable[[Any], str]] = field(default_factory=dict)


@dataclass(frozen=True)
class FigureBlock:
    """A figure, or its rendered SVG, with a caption."""

    figure: Figure | SvgImage
    caption: str = ""


@dataclass(frozen=True)
class CodeBlock:
    """Preformatted text."""

    text: str


# A string is a paragraph, a list of strings is a bulleted list, and `Markup` is not escaped.
type Block = str | list[str] | pd.DataFrame | SortableTable | FigureBlock | Card | CodeBlock


@dataclass(frozen=True)
class Section:
    """A heading and its blocks. Blocks that are None are skipped."""

    heading: str
    blocks: Sequence[Block | None]


@dataclass(frozen=True)
class Page:
    """An HTML report that needs no network access.

    Parameters
    ----------
    title : str
        Document title and main heading.
    sections : sequence of Section
        Body of the page.
    subtitle : str, default ""
        Text below the title and the alerts.
    warnings : sequence of str, default ()
        Warnings in the header, repeated in the footer.
    scripts : sequence of str, default ()
        Names of JavaScript files in the templates directory to embed after ``tables.js``.
    alerts : sequence of str, default ()
        Critical warnings, in bold directly below the title.
    is_private : bool, default False
        Whether the page contains real participants' ids or values. If True, it has a notice.
    """

    title: str
    sections: Sequence[Section]
    subtitle: str = ""
    warnings: Sequence[str] = ()
    scripts: Sequence[str] = ()
    alerts: Sequence[str] = ()
    is_private: bool = False

    def render_html(self) -> str:
        script = "\n".join(map(_read_asset, ("tables.js", *self.scripts)))
        html = render_template(
            "page.html",
            page=self,
            sections=[
                (
                    section.heading,
                    [_render_block(block) for block in section.blocks if block is not None],
                )
                for section in self.sections
            ],
            style=Markup(_read_asset("page.css")),
            script=Markup(script),
            script_hash=_encode_base64(hashlib.sha256(script.encode()).digest()),
            version=__version__,
        )
        return str(html)

    def write(self, path: Path) -> None:
        path.write_bytes(self.render_html().encode(errors="replace"))


class _Cell(NamedTuple):
    text: str
    # Sort key of a numeric cell.
    value: float | None = None


def build_truncated_table(frame: pd.DataFrame, max_rows: int, file_name: str) -> SortableTable:
    """Build a table of at most `max_rows` rows, citing `file_name` for any omitted rows."""
    caption = f"The first {max_rows:,}; {file_name} has all." if len(frame) > max_rows else ""
    return SortableTable(frame.head(max_rows), caption)


def render_template(template_name: str, **context: Any) -> Markup:
    """Render a file of the templates directory, escaping every value that is not `Markup`."""
    return Markup(_get_jinja_environment().get_template(template_name).render(context))


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if isinstance(value, Integral) or abs(value) >= 1000 else f"{value:.3g}"


@cache
def _get_jinja_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment


def _read_asset(file_name: str) -> str:
    return (files(__package__) / "templates" / file_name).read_text(encoding="utf-8")


def _encode_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _render_block(block: Block) -> Markup:
    macros: Any = _get_jinja_environment().get_template("blocks.html").module
    match block:
        case Markup():
            return block
        case str():
            return Markup(f"<p>{escape(block)}</p>")
        case list():
            return macros.bullets(block)
        case pd.DataFrame():
            return _render_block(SortableTable(block))
        case FigureBlock(figure, caption):
            # In an <img> element, an SVG's ids and styles cannot collide with those of another.
            svg, size_inches = render_svg(figure) if isinstance(figure, Figure) else figure
            size_pixels = (int(112 * inches) for inches in size_inches)
            return macros.picture(_encode_base64(svg), caption, *size_pixels)
        case SortableTable():
            return macros.table(*_build_table_layout(block), block.caption)
        case Card():
            return macros.card(block)
        case CodeBlock(text):
            return Markup(f"<pre>{escape(text)}</pre>")
    raise TypeError(f"`block` must be one of the types in `Block`; got {type(block).__name__}.")


def _build_table_layout(table: SortableTable) -> tuple[Any, ...]:
    """Return the (name, span) group headers, the (name, is_numeric) headers and the cell rows."""
    names, group_headers = table.frame.columns.get_level_values(-1), []
    if table.frame.columns.nlevels > 1:
        groups = groupby(table.frame.columns.get_level_values(0))
        group_headers = [(name, len(list(group))) for name, group in groups]
    columns = [
        [_build_cell(value, table.formats.get(name, _format_number)) for value in column.tolist()]
        for name, (_, column) in zip(names, table.frame.items(), strict=True)
    ]
    is_numeric = [any(cell.value is not None for cell in column) for column in columns]
    return group_headers, list(zip(names, is_numeric, strict=True)), zip(*columns, strict=True)


def _build_cell(value: Any, formatter: str | Callable[[Any], str]) -> _Cell:
    if isinstance(value, str):
        return _Cell(value)
    if pd.isna(value) is True:
        return _Cell("")
    if pd.api.types.is_bool(value):
        return _Cell("yes" if value else "no")
    if isinstance(value, Real):
        text = format(value, formatter) if isinstance(formatter, str) else formatter(value)
        return _Cell(text, float(value))
    return _Cell(str(value))
