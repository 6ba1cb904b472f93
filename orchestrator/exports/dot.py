"""Draws trees in Graphviz's language."""

import textwrap
from collections.abc import Iterable, Iterator
from typing import Any

from loomwork.clients.text import printable

_LINE_CHARS = 36
_MAX_LINES = 8
# In a quoted label, a backslash begins an escape and an ampersand an HTML entity.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
_LOOKS = {
    "returned": 'fillcolor="#bfe8c5", color="#1b7a34", peripheries=2',
    "committed": 'fillcolor="#d6e6fb", color="#1f5fb0"',
    "pruned": 'style="rounded,dashed", color="#999999", fontcolor="#666666"',
    "open": 'fillcolor="white", color="#333333"',
}
_LEGEND = "green and doubled: returned; blue: committed; dashed: pruned; white: open"


def draw(trees: Iterable[dict[str, Any]]) -> Iterator[str]:
    """One graph, with a cluster for each tree."""
    yield f'digraph trees {{\nrankdir=LR; label="{_LEGEND}"; fontname="sans-serif"\n'
    yield 'node [shape=box, style="rounded,filled", fontname="sans-serif", fontsize=10]\n'
    for number, tree in enumerate(trees):
        title = _label([f"{tree['run']}, row {tree['row']}"])
        yield f"subgraph cluster_{number} {{\nlabel={title}\n"
        results = set(tree["results"])
        for node in tree["nodes"]:
            name = f"t{number}n{node['node']}"
            state = "returned" if node["node"] in results else node["state"]
            text = node["text"] if node["node"] else tree["prompt"] + node["text"]
            label = _label([*_wrapped(text), *_facts(node)])
            yield f'{name} [class="{state}", label={label}, {_LOOKS[state]}]\n'
            if node["parent"] is not None:
                look = 'style=dashed, color="#999999"' if state == "pruned" else "penwidth=1.5"
                yield f"t{number}n{node['parent']} -> {name} [{look}]\n"
        yield "}\n"
    yield "}\n"


def _wrapped(text: str) -> list[str]:
    shown = text[: _LINE_CHARS * (_MAX_LINES + 1)].replace("\n", "↵ ")
    return textwrap.wrap(shown, _LINE_CHARS, max_lines=_MAX_LINES, placeholder=" …")


def _facts(node: dict[str, Any]) -> list[str]:
    facts = [] if node["score"] is None else [f"score {node['score']:.2f}"]
    facts += [node["finish"]] if node["finish"] else []
    return [f"[{', '.join(facts)}]"] if facts else []


def _label(lines: list[str]) -> str:
    escaped = (printable(line).replace("\n", " ").translate(_ESCAPES) for line in lines)
    return '"' + "".join(f"{line}\\l" for line in escaped) + '"'
