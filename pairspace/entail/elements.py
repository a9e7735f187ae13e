"""The knowledge elements of a claim: the nodes and the tuples of its graph."""

import logging
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from pairspace.errors import PairspaceError, first_line
from pairspace.runtime.extras import import_extra
from pairspace.words.names import plain_words

_MOST_BRACKETS = 200


class Element(NamedTuple):
    """A node or a tuple of a claim's graph.

    Named as in the authors' annotations: `z1 boy`, or `z0 ride :arg0 z1 boy`.
    """

    name: str
    words: tuple[str, ...]  # a node's concept, or a tuple's head, role and tail
    nodes: tuple[int, ...] = ()  # for a tuple, the places of its nodes among the claim's elements


Elements = tuple[Element, ...]


def amr_elements(amr: str) -> Elements:
    """The elements of a claim that is given as an AMR graph.

    The graph is in PENMAN notation, and is simplified: no sense suffixes, no numbers on :op and :snt, no inverses.
    """
    graph = _decode(amr)
    nodes = {variable: f"{variable} {_simple(concept)}" for variable, _, concept in graph.instances()}
    edges = []
    for head, role, tail in (*graph.edges(), *graph.attributes()):
        role = re.sub(r"^:(op|snt)\d+$", r":\1", role.lower())
        edges.append((nodes[head], role, nodes.get(tail) or tail.lower()))
    constants = [tail for _, _, tail in edges if tail not in nodes.values()]
    return _assemble([*nodes.values(), *constants], edges)


def pair_elements(state: str, object_: str) -> Elements:
    """The two nodes and one tuple of "a STATE OBJECT"."""
    head = f"z0 {object_}"
    tail = f"z1 {state}"
    return _assemble([head, tail], [(head, ":mod", tail)])


def named_elements(names: Iterable[str]) -> Elements:
    """The elements with these names, as the annotation file gives them. Its constants are no nodes."""
    nodes = []
    edges = []
    for name in names:
        if match := re.fullmatch(r"(\S+ \S+) (:\S+) (\S.*)", name):
            edges.append((match[1], match[2], match[3]))
        elif re.fullmatch(r"[^\s:]\S* [^\s:]\S*", name):
            nodes.append(name)
        else:
            raise PairspaceError(
                f"{name!r} is neither a node such as 'z1 boy' nor a tuple such as 'z0 ride :arg0 z1 boy'."
            )
    return _assemble(nodes, edges)


def _assemble(nodes: Iterable[str], edges: Iterable[tuple[str, str, str]]) -> Elements:
    places = {name: place for place, name in enumerate(dict.fromkeys(nodes))}
    tuples = (
        Element(
            f"{head} {role} {tail}",
            (_words(head), plain_words(role), _words(tail)),
            tuple(places[end] for end in (head, tail) if end in places),
        )
        for head, role, tail in dict.fromkeys(edges)
    )
    return (*(Element(name, (_words(name),)) for name in places), *tuples)


def _words(node: str) -> str:
    """A node's words, without its variable. A constant has none."""
    if re.fullmatch(r"[-+]?[\d.]*", node):  # a number or a polarity, whose sign matters
        return node
    return plain_words(node if node.startswith('"') else node.split(" ", 1)[-1])


def _simple(concept: str) -> str:
    return re.sub(r"-\d\d$", "", concept).lower()


def _decode(amr: str) -> Any:
    penman = import_extra("penman", "entail", "Reading AMR")
    logging.getLogger("penman").setLevel(logging.ERROR)  # what it warns of is an error below
    text = " ".join(line for line in amr.splitlines() if not line.lstrip().startswith("#")).strip()
    brackets = re.findall(r"[()]", re.sub(r'"(\\.|[^"\\])*"', "", text))
    try:
        if len(brackets) > 2 * _MOST_BRACKETS:
            raise ValueError(f"it has over {_MOST_BRACKETS} nodes")
        graphs = penman.loads(text)
        if len(graphs) != 1 or brackets.count("(") != brackets.count(")") or not text.endswith(")"):
            raise ValueError("it is not exactly one graph in brackets")
        graph = graphs[0]
        if len(graph.instances()) != len(graph.variables()) or len(graph.instances()) != brackets.count("("):
            raise ValueError("a variable is defined twice")
        if any(None in triple or triple[1] == ":" for triple in graph.triples):
            raise ValueError("a concept, a role or a target is missing")
        for head, _, tail in graph.attributes():
            if head not in graph.variables() or re.fullmatch(r"[a-z]\d*", tail):
                raise ValueError(f"the variable {tail if head in graph.variables() else head} is never defined")
    except (penman.DecodeError, ValueError) as error:
        reason = getattr(error, "message", None) or first_line(error)
        raise PairspaceError(
            f"The AMR is malformed: {reason}. Write it as in (r / ride-01 :ARG0 (b / boy))."
        ) from error
    return graph
