"""Parsing and evaluation of terms, which are products of variables at a slot and a lag.

`A[2] * E_lag1` is the action at slot 2 times yesterday's E, and `1` or `intercept` is the empty
product. In a pattern, `[k]` is the current slot, `[<k]` expands to one term per earlier slot, and
`[*]` expands to one term per slot.
"""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from jitaikit.errors import InputError
from jitaikit.utils.arrays import Array

INTERCEPT = "intercept"
_LABEL = re.compile(r"(?P<name>.+?)(\[(?P<slot>[1-9]\d{0,3})\])?(_lag(?P<lag>[1-9]\d{0,3}))?", re.S)
_ONE = np.ones((1, 1))


class Node(NamedTuple):
    """A variable at a 1-based `slot`, `lag` days before today.

    Slot 0 means the single value of a daily variable, or the current slot of a per-slot variable.
    """

    name: str
    slot: int = 0
    lag: int = 0

    @property
    def label(self) -> str:
        """The node as text: `E`, `M[2]`, `E_lag1`, `M[2]_lag1`, or `R_lead1` for tomorrow's R."""
        slot = f"[{self.slot}]" if self.slot else ""
        day = f"_lag{self.lag}" if self.lag > 0 else f"_lead{-self.lag}" if self.lag else ""
        return f"{self.name}{slot}{day}"

    @property
    def key(self) -> str:
        """The node's key in a decision's values: its label if it is lagged, otherwise its name."""
        return self.label if self.lag else self.name


type Term = tuple[Node, ...]
# Returns a node's values. The arrays of all nodes broadcast together.
type NodeLookup = Callable[[Node], Array]


def evaluate_term(term: Term, get_value: NodeLookup) -> Array:
    """Multiply the values of a term's nodes. The empty product is 1, with shape (1, 1)."""
    product = get_value(term[0]) if term else _ONE
    for node in term[1:]:
        product = product * get_value(node)
    return product


def sum_terms(terms: Iterable[Term], get_value: NodeLookup) -> Array:
    """Sum the values of `terms`. The empty sum is 0, with shape (1, 1)."""
    products = [evaluate_term(term, get_value) for term in terms]
    return sum(products[1:], products[0]) if products else 0 * _ONE


def increment_node(get_value: NodeLookup, incremented_node: Node) -> NodeLookup:
    """Return a lookup that adds 1 to the values of `incremented_node`."""
    return lambda node: get_value(node) + (node == incremented_node)


def format_study_term(term: Term) -> str:
    """Format a term as in a study file: `A * E`, or `intercept`."""
    return " * ".join(node.label for node in term) or INTERCEPT


def format_testbed_term(term: Term) -> str:
    """Format a term as in a testbed's files: `A*E`, or `1`."""
    return "*".join(node.label for node in term) or "1"


def parse_node(label: str) -> Node:
    """Parse a label such as `M[2]_lag1`. Raise `InputError` if it is blank."""
    if not (match := _LABEL.fullmatch(label.strip())):
        raise InputError(
            "A variable name is empty. A term is `intercept`, a variable, or variables joined by *."
        )
    return Node(match["name"], int(match["slot"] or 0), int(match["lag"] or 0))


def parse_term(text: str) -> Term:
    """Parse node labels joined by `*`, dropping the factors `1` and `intercept`."""
    nodes = map(parse_node, text.split("*"))
    return tuple(node for node in nodes if node.label not in ("1", INTERCEPT))


def expand_term_patterns(patterns: Iterable[str], slot: int, slot_count: int) -> tuple[Term, ...]:
    """Expand `[k]`, `[<k]` and `[*]` in `patterns`, with k equal to `slot`."""
    texts = []
    for pattern in patterns:
        text = pattern.replace("[k]", f"[{slot}]")
        if "[<k]" in text:
            texts += [text.replace("[<k]", f"[{number}]") for number in range(1, slot)]
        elif "[*]" in text:
            texts += [text.replace("[*]", f"[{number}]") for number in range(1, slot_count + 1)]
        else:
            texts.append(text)
    return tuple(parse_term(text) for text in texts)
