"""Figure style and export. Matplotlib's global rcParams are changed only temporarily."""

import io
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import east_asian_width

import matplotlib
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from jitaikit.errors import InputError

# Okabe and Ito's palette, which stays distinct under the common colour-vision deficiencies.
BLUE, VERMILION, GREEN, ORANGE = "#0072b2", "#d55e00", "#009e73", "#e69f00"
PURPLE, SKY_BLUE, NEAR_BLACK, GREY = "#cc79a7", "#56b4e9", "#1d2329", "#b4bcc4"
DARK_GREY = "#59626b"
COLOURS = (BLUE, VERMILION, GREEN, ORANGE, PURPLE, SKY_BLUE, NEAR_BLACK, "#7a828a")
MARKERS = ("o", "^", "s", "D", "v", "P", "X", "*")
# A figure of this width fills the page's column, and its text is legible in print.
FIGURE_WIDTH_INCHES = 9.0
NARROW_FIGURE_WIDTH_INCHES = 0.7 * FIGURE_WIDTH_INCHES

# Timestamps are omitted so that the same result always gives the same bytes.
_METADATA_BY_FORMAT: dict[str, dict[str, Any]] = {
    "pdf": {"CreationDate": None},
    "svg": {"Date": None, "Creator": None, "Format": None, "Type": None},
    "png": {},
}
# Fonts for scripts that DejaVu Sans lacks.
_FALLBACK_FONTS = (
    "Noto Sans CJK JP",
    "Noto Sans CJK SC",
    "Arial Unicode MS",
    "Microsoft YaHei",
    "Malgun Gothic",
    "Nirmala UI",
    "WenQuanYi Zen Hei",
)
_INVALID_XML_PATTERN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


@cache
def _build_rc_params() -> Any:
    font_names = {font.name for font in font_manager.fontManager.ttflist}
    defaults = matplotlib.rcParamsDefault
    return {
        **{key: defaults[key] for key in defaults if key != "backend"},
        "font.family": ["sans-serif", *(name for name in _FALLBACK_FONTS if name in font_names)],
        "font.sans-serif": ["DejaVu Sans", "Verdana"],
        "font.size": 9,
        "text.parse_math": False,
        "text.color": NEAR_BLACK,
        "axes.prop_cycle": cycler(color=COLOURS),
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.edgecolor": DARK_GREY,
        "axes.titlesize": 9.5,
        "axes.titlelocation": "left",
        # A fixed position avoids Matplotlib's slow automatic title placement.
        "axes.titley": 1.0,
        "xtick.labelsize": 8.5,
        "ytick.labelsize": 8.5,
        "legend.frameon": False,
        "grid.color": "#e3e7ea",
        "savefig.dpi": 200,
        "svg.fonttype": "none",
        "svg.hashsalt": "jitaikit",
        "pdf.fonttype": 42,
    }


@contextmanager
def use_plot_style() -> Iterator[None]:
    """Apply the package's rcParams, as a context manager or a decorator.

    Mathtext parsing is disabled, so a logarithmic axis needs a formatter that does not use it.
    """
    with matplotlib.rc_context(_build_rc_params()):
        yield


def create_figure(height: float, *, is_narrow: bool = False) -> Figure:
    """Create a figure with constrained layout, `height` inches high and by default full width."""
    width = NARROW_FIGURE_WIDTH_INCHES if is_narrow else FIGURE_WIDTH_INCHES
    return Figure(figsize=(width, height), layout="constrained")


def truncate_label(text: str, max_length: int = 32) -> str:
    """Collapse whitespace and shorten `text` to at most `max_length` characters.

    The ellipsis goes in the middle, because similar names often differ at the end. The limit is
    lower for text with wide East Asian characters.
    """
    text = " ".join(text.split())
    if any(east_asian_width(character) in ("W", "F") for character in text):
        max_length = max_length * 3 // 5
    if len(text) <= max_length:
        return text
    tail_length = (max_length - 1) // 3
    return f"{text[: max_length - 1 - tail_length]}…{text[len(text) - tail_length :]}"


@use_plot_style()
def add_corner_label(figure: Figure, label: str) -> Figure:
    """Add a label such as "Synthetic data" at the bottom left, so that exported copies have it."""
    if label:
        width, height = figure.get_size_inches()
        figure.text(0.05 / width, 0.05 / height, label, fontsize=7.5, color="#9c4400")
    return figure


def check_format(file_format: str) -> None:
    """Raise `InputError` unless `file_format` is "pdf", "svg" or "png"."""
    if file_format not in _METADATA_BY_FORMAT:
        raise InputError(f"The figure format must be pdf, svg or png; got {file_format!r}.")


@use_plot_style()
def render_figure(figure: Figure, file_format: str) -> bytes:
    """Render `figure` as the contents of a "pdf", "svg" or "png" file."""
    check_format(file_format)
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        if file_format == "svg":
            # Missing glyphs are harmless: SVG stores text, which the viewer renders with its fonts.
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
        figure.savefig(buffer, format=file_format, metadata=_METADATA_BY_FORMAT[file_format])
    content = buffer.getvalue()
    if file_format == "svg":
        return _INVALID_XML_PATTERN.sub("\ufffd", content.decode()).encode()
    return content


class SvgImage(NamedTuple):
    """A rendered figure and its (width, height), for embedding in a page."""

    svg: bytes
    size_inches: tuple[float, float]


def render_svg(figure: Figure) -> SvgImage:
    """Render `figure` for embedding in a page."""
    width, height = figure.get_size_inches()
    return SvgImage(render_figure(figure, "svg"), (width, height))


def write_figures(figures: Mapping[str, Figure], directory: Path, file_format: str) -> None:
    """Write one file per figure, with sanitised names that are unique regardless of case."""
    check_format(file_format)
    directory.mkdir(parents=True, exist_ok=True)
    written_stems: set[str] = set()
    for name, figure in figures.items():
        stem = base_stem = re.sub(r"[^\w-]+", "_", name)[:60]
        copy_number = 1
        while stem.casefold() in written_stems:
            copy_number += 1
            stem = f"{base_stem}-{copy_number}"
        written_stems.add(stem.casefold())
        (directory / f"{stem}.{file_format}").write_bytes(render_figure(figure, file_format))
