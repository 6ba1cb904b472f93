"""How long the viewer makes a user wait, in Chromium, on 100,000 rows and on 5,000-node trees."""

import argparse
import asyncio
import random
import sqlite3
import string
import tempfile
import time
from collections import defaultdict
from contextlib import closing
from pathlib import Path

from common import LOOMWORK, describe_machine, print_table, server_process, spread

from loomwork.orchestrator.records import Result, RowRecord, Searched
from loomwork.orchestrator.store import layout
from loomwork.orchestrator.store.writer import open_store
from tests.support.helpers import run
from tests.support.toy_server import ToyServer
from tests.support.viewing import CHROMIUM, SHAPED, chromium

_SHAPES = ("bushy", "deep", "wide")
_QUESTIONS = ("Is there an animal in the story?", "Is the story happy?")

# From an action until the frame that shows its outcome has been drawn, by the page's own clock.
_TIMED = """async ([action, selector, text]) => {
    const $ = (selector) => document.querySelector(selector);
    const frame = () => new Promise(requestAnimationFrame);
    const start = performance.now();
    if (action.hash) location.hash = action.hash;
    if (action.scroll) $(action.scroll).scrollTop = 1e9;
    if (action.key) $("#tree").dispatchEvent(new KeyboardEvent("keydown", action));
    if (action.field) {
        $(action.field).value = action.value;
        for (const name of ["input", "change"]) $(action.field).dispatchEvent(new Event(name));
    }
    do await frame(); while (!$(selector)?.textContent.includes(text));
    await new Promise((resolve) => setTimeout(resolve));
    return performance.now() - start;
}"""
_SCROLLED = """async () => {
    const [tree, numFrames] = [document.querySelector("#tree"), 60];
    tree.scrollTo(0, 0);
    const start = performance.now();
    for (let i = 0; i < numFrames; i++) {
        tree.scrollBy(40, 20);
        await new Promise(requestAnimationFrame);
    }
    return (performance.now() - start) / numFrames;
}"""


async def make_run(folder: Path, num_rows: int) -> int:
    """The trees are a real run's. The other rows go straight into its store. Returns the best."""
    async with ToyServer().running() as toy:
        await run(toy.job(scorer=[]) | {"search": SHAPED}, _SHAPES, folder)
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 8))) for _ in range(9999)]
    scores = {row: rng.gauss(1, 2) for row in range(len(_SHAPES), num_rows)}
    async with open_store(folder) as store:
        await store.begin(store.job, num_rows, None)
        for row, score in scores.items():
            prompt, text = (" ".join(rng.choices(words, k=count)) for count in (20, 150))
            parts = dict.fromkeys(_QUESTIONS, score)
            result = Result(f"{text} <{row}>", score, parts, -50.0, "eos")
            store.save(Searched(RowRecord(row, {"prompt": prompt}, "ok", results=[result])))
            if row % 5000 == 0:
                await store.committed()
    return max(scores, key=scores.__getitem__)


def longest_wait_for_lock(folder: Path, is_done: asyncio.Event) -> float:
    """What a commit would wait. It polls, since SQLite's own waiting sleeps in growing steps."""
    longest = 0.0
    with closing(sqlite3.connect(folder / layout.DATABASE, timeout=0)) as db:
        while not is_done.is_set():
            start = time.perf_counter()
            while not db.in_transaction:
                try:
                    db.execute("BEGIN EXCLUSIVE")
                except sqlite3.OperationalError:
                    time.sleep(0.001)
            longest = max(longest, time.perf_counter() - start)
            db.rollback()
            time.sleep(0.05)
    return longest


async def measure(page, folder: Path, num_rows: int, best: int) -> dict[str, float]:
    figures = {}

    async def timed(name: str, selector: str, text: str, **action: str) -> None:
        figures[name] = await page.evaluate(_TIMED, [action, selector, text])

    async def since_start(name: str, selector: str, text: str) -> None:
        await timed(name, selector, text)
        figures[name] = 1000 * (time.perf_counter() - start)

    start, is_done = time.perf_counter(), asyncio.Event()
    with server_process(*LOOMWORK, "view", str(folder), "--port", "0") as url:
        waited = asyncio.create_task(asyncio.to_thread(longest_wait_for_lock, folder, is_done))
        try:
            await page.goto(url)
            await since_start("From the command to the first rows", ".item", "#0")
            await since_start("From the command to the whole index", "#count", f"{num_rows:,}")
            last = num_rows - 1
            await timed("Scroll to the last row", "#listed", f"#{last}", scroll="#list")
            await timed("Sort by score", ".item", f"#{best}", field="#sort", value="best")
            for name, text, shown in (
                ("Search that finds one row", f" <{last}>", "1 row"),
                ("Search that finds all rows", "e", f"{num_rows:,} rows"),
            ):
                await timed(name, "#count", shown, field="#search", value=text)
            await page.uncheck("#fold")
            for row, shape in reversed(list(enumerate(_SHAPES))):
                await timed(f"Open the {shape} tree", "#prompt", shape, hash=f"row={row}")
                await timed(f"Move by a key in the {shape} tree", "#step", "", key="ArrowLeft")
                figures[f"A frame of scrolling in the {shape} tree"] = await page.evaluate(
                    _SCROLLED
                )
            await page.goto("about:blank")
        finally:
            is_done.set()
        figures["Longest wait of a writer, meanwhile"] = 1000 * await waited
    return figures


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if not CHROMIUM:
        raise SystemExit("there is no chromium on PATH")
    figures = defaultdict(list)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        best = await make_run(folder, options.rows)
        async with chromium() as browser:
            megabytes = (folder / layout.RESULTS).stat().st_size / 1e6
            print(f"{describe_machine('aiohttp')}, Chromium {browser.version}")
            print(f"{options.rows:,} rows, {megabytes:.0f} MB of results\n")
            page = await browser.new_page(viewport={"width": 1440, "height": 900})
            for _ in range(options.rounds):
                for what, figure in (await measure(page, folder, options.rows, best)).items():
                    figures[what].append(figure)
    print_table(["", "Milliseconds"], ([what, spread(each, 0)] for what, each in figures.items()))


if __name__ == "__main__":
    asyncio.run(main())
