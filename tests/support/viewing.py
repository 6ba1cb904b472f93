"""A browser for the viewer, and a strategy that gives a row the tree that its prompt names."""

import random
import shutil
from contextlib import asynccontextmanager

from loomwork import Step

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
_OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-component-update", "--disable-sync"]
NUM_NODES = 5000
SHAPED = {"strategy": f"{__file__}:shaped"}


@asynccontextmanager
async def chromium():
    from playwright.async_api import async_playwright

    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=CHROMIUM, args=_OFFLINE)
        try:
            yield browser
        finally:
            await browser.close()


async def shaped(context):
    result = await _SHAPES[context.row["prompt"]](context)
    for node in context.nodes:
        node.state = "pruned"
    for node in result.lineage():
        node.state = "committed"
    return [result]


def _grow(context, pick_parent):
    """The last node is the result."""
    for number in range(1, NUM_NODES + 1):
        parent = pick_parent(context.nodes)
        keep = parent.step.keep + len(parent.step.text)
        finish = "eos" if number == NUM_NODES else None
        context.attach(parent, Step(keep, f" this is step {number}", [0] * 4, -1.0, finish))
    return context.nodes[-1]


async def _bushy(context):
    rng = random.Random(0)
    return _grow(context, lambda nodes: rng.choice(nodes[-200:]))


async def _deep(context):
    return _grow(context, lambda nodes: nodes[-1])


async def _wide(context):
    return _grow(context, lambda nodes: nodes[0])


async def _routed(context):
    """An emoji in two tokens, and then a stop string that takes back part of the first step."""
    first = context.attach(
        context.root,
        Step(
            0,
            "Hi 😀 you ST",
            [0] * 6,
            routing="samsas",
            pieces=("Hi", " ", "", "\ufffd", " you", " ST"),
        ),
    )
    return context.attach(first, Step(9, "", [0], finish="stop", routing="m", pieces=("OP",)))


async def _lookahead(context):
    """The step that scores less leads to the better end. The toy judge likes z."""
    ends = []
    for first, second in (("z", "-"), ("-", "zzz")):
        step = context.attach(context.root, Step(0, first, [0]))
        ends.append(context.attach(step, Step(1, second, [0], finish="eos")))
    await context.score(context.nodes[1:])
    return ends[-1]


_SHAPES = {
    "bushy": _bushy,
    "deep": _deep,
    "wide": _wide,
    "routed": _routed,
    "lookahead": _lookahead,
}
