"""Tokenizer and parser that split dagitty-style text into settings, declarations and arrows."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise, product
from typing import NamedTuple

from jitaikit.errors import InputError

MAX_DEPTH = 20
MAX_ARROWS = 50_000

_NAME = r"[^\W\d][\w.]*(?:\[\d+\]\w*)?"
_TOKEN = re.compile(
    r"""(?P<skip>[\s;,]+|\#[^\n]*|//[^\n]*|/\*.*?\*/)
      |(?P<arrow><->|->|<-|--)
      |(?P<quoted>"[^"\n]*")
      |(?P<name>NAME)
      |(?P<number>[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?(?!\w)|[-+])
      |(?P<mark>[][{}=])
      |(?P<other>\w+|.)""".replace("NAME", _NAME),
    re.VERBOSE | re.DOTALL,
)


class Token(NamedTuple):
    """A lexical token and its location. `kind` is a group name of `_TOKEN`, or "end"."""

    kind: str
    text: str
    source: str
    line_number: int
    offset: int

    @property
    def value(self) -> str:
        return self.text.strip('"')

    def make_error(self, message: str) -> InputError:
        return InputError(f"{self.source}, line {self.line_number}: {message}")


# An attribute without a value maps to "".
Attributes = dict[str, str]


@dataclass
class Statements:
    """The parsed statements of a graph, including those of a preset that it extends."""

    # The source text, with the preset's text in place of `extends = NAME`.
    text: str
    settings: list[tuple[Token, str]] = field(default_factory=list)
    declarations: list[tuple[Token, Attributes]] = field(default_factory=list)
    # (parent, child, edge attributes).
    arrows: list[tuple[Token, Token, Attributes]] = field(default_factory=list)
    # The original spelling of each quoted name, by normalised name.
    columns: dict[str, str] = field(default_factory=dict)


def parse_statements(text: str, source: str, presets: Callable[[str], str | None]) -> Statements:
    """Parse the text of a graph into statements.

    `source` identifies the text in error messages. `presets` maps the name in `extends = NAME`
    to the text of that graph, or to None if there is no such preset.
    """
    return _Parser(text, source, presets).parse()


def _tokenize_text(text: str, source: str) -> list[Token]:
    tokens, line_number = [], 1
    for match in _TOKEN.finditer(text):
        token = Token(str(match.lastgroup), match.group(), source, line_number, match.start())
        if token.kind == "other":
            raise token.make_error(
                f"cannot read {token.text[:40]!r}. A name starts with a letter and contains "
                'letters, digits, `_` and `.`; an arrow is `->`; quotes are `"`; '
                "quotes and comments must be closed."
            )
        if token.kind != "skip":
            tokens.append(token)
        line_number += token.text.count("\n")
    return [*tokens, Token("end", "", source, line_number, len(text))]


class _Parser:
    """A recursive-descent parser."""

    def __init__(self, text: str, source: str, presets: Callable[[str], str | None]) -> None:
        # A stack: the next token is last.
        self.tokens = _tokenize_text(text, source)[::-1]
        self.presets = presets
        self.statements = Statements(text)
        self.has_preset = False

    def parse(self) -> Statements:
        lookahead = [token.text for token in self.tokens[:-4:-1]]
        if lookahead[0] == "dag" and "{" in lookahead and self.tokens[-2].kind != "arrow":
            # Discard `dag` and the optional graph name before the brace.
            del self.tokens[-lookahead.index("{") :]
            self._parse_group(0, is_wrapper=True)
        while self.tokens[-1].kind != "end":
            self._parse_statement(0, is_in_group=False)
        return self.statements

    def _skip_symbol(self, symbol: str) -> bool:
        """Consume the next token if it is `symbol`, and return whether it was."""
        if is_match := self.tokens[-1].text == symbol:
            self.tokens.pop()
        return is_match

    def _expect_token(self, expected: str, *kinds: str) -> Token:
        """Consume a token of one of `kinds`, which `expected` describes in the error message."""
        token = self.tokens.pop()
        if token.kind not in kinds:
            actual = f"`{token.text}`" if token.text else "the end of the text"
            raise token.make_error(f"expected {expected}, but found {actual}.")
        return token

    def _parse_value(self) -> Token:
        return self._expect_token("a value after `=`", "name", "number", "quoted")

    def _parse_statement(self, depth: int, is_in_group: bool) -> list[Token]:
        """Parse a setting, or a chain of groups with attributes, and return its variable names."""
        if self.tokens[-1].kind == "name" and self.tokens[-2].text == "=":
            name, _ = self.tokens.pop(), self.tokens.pop()
            self._add_setting(name, self._parse_value())
            return []
        groups, arrows = [self._parse_group(depth)], []
        while self.tokens[-1].kind == "arrow":
            arrows.append(self.tokens.pop())
            groups.append(self._parse_group(depth))
        attributes = self._parse_attributes()
        if attributes and not arrows:
            self.statements.declarations += [(name, attributes) for name in groups[0]]
        elif not arrows and not is_in_group and (bare_names := groups[0]):
            # Without this check, `A, C -> R` would silently drop the edge from A.
            raise bare_names[0].make_error(
                f"{bare_names[0].text} stands alone, with no arrow or attribute. Put several names "
                "in braces, as in `{A C} -> R`, or declare it with exactly one moment, as in "
                "`X [night]`."
            )
        for arrow, (left, right) in zip(arrows, pairwise(groups), strict=True):
            self._add_arrows(left, arrow, right, attributes)
        return [name for group in groups for name in group]

    def _add_arrows(
        self, left: list[Token], arrow: Token, right: list[Token], attributes: Attributes
    ) -> None:
        if arrow.text in ("<->", "--"):
            raise arrow.make_error(
                f"`{arrow.text}` has no direction. For a latent common cause, declare an "
                "`unobserved` variable with an edge to each side."
            )
        if len(self.statements.arrows) + len(left) * len(right) > MAX_ARROWS:
            raise arrow.make_error(f"a graph may have at most {MAX_ARROWS:,} arrows.")
        pairs = product(left, right) if arrow.text == "->" else product(right, left)
        self.statements.arrows += [(parent, child, attributes) for parent, child in pairs]

    def _parse_group(self, depth: int, is_wrapper: bool = False) -> list[Token]:
        """Parse a variable name or a block in braces, and return its variable names.

        `is_wrapper` marks dagitty's outer `dag { }`, whose statements count as top-level ones.
        """
        opening = self.tokens[-1]
        if not self._skip_symbol("{"):
            return [self._parse_variable_name()]
        if depth >= MAX_DEPTH:
            raise opening.make_error(f"braces may be nested at most {MAX_DEPTH} deep.")
        names = []
        while not self._skip_symbol("}"):
            if self.tokens[-1].kind == "end":
                raise opening.make_error("this `{` is never closed. Add a `}`.")
            names += self._parse_statement(depth + 1, is_in_group=not is_wrapper)
        return names

    def _parse_variable_name(self) -> Token:
        """Parse a name. A quoted "step count" becomes step_count, with column "step count"."""
        token = self._expect_token("a variable's name", "name", "quoted")
        if token.kind == "name" or re.fullmatch(_NAME, token.value):
            return token._replace(text=token.value)
        name = re.sub(r"[^\w.]+", "_", token.value).strip("_.")
        name = name if re.match(_NAME, name) else f"_{name}"
        base_name = re.sub(r"_(lag\d+|earlier|previous)$", "", name)
        columns = self.statements.columns
        if base_name == name and columns.setdefault(name, token.value) != token.value:
            raise token.make_error(
                f'{token.text} and "{columns[name]}" both become the variable {name}. Rename one.'
            )
        return token._replace(text=name)

    def _parse_attributes(self) -> Attributes:
        attributes: Attributes = {}
        while self._skip_symbol("["):
            while not self._skip_symbol("]"):
                name = self._expect_token("an attribute or `]`", "name")
                if name.text in attributes:
                    raise name.make_error(f"the attribute `{name.text}` is given twice. Keep one.")
                attributes[name.text] = self._parse_value().value if self._skip_symbol("=") else ""
        return attributes

    def _add_setting(self, name: Token, value: Token) -> None:
        """Record a setting or, for `extends`, include the preset's statements and text."""
        if name.text != "extends":
            self.statements.settings.append((name, value.value))
            return
        if self.has_preset:
            raise name.make_error("a graph can extend only one preset. Keep one `extends`.")
        preset_text = self.presets(value.value)
        if preset_text is None:
            raise name.make_error(f"`extends` needs the name of a preset graph, not {value.text}.")
        base, statements = parse_statements(preset_text, value.value, self.presets), self.statements
        statements.settings += base.settings
        statements.declarations += base.declarations
        statements.arrows += base.arrows
        statements.columns = base.columns | statements.columns
        text, end_offset = statements.text, value.offset + len(value.text)
        statements.text = f"{text[: name.offset]}{base.text.rstrip()}\n{text[end_offset:]}"
        self.has_preset = True
