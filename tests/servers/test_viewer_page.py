"""The viewer's page, in Chromium, on real run folders."""

import asyncio
import itertools
import re
from contextlib import asynccontextmanager

import pytest
import pytest_asyncio
from playwright.async_api import expect

import loomwork
from loomwork.orchestrator import pulse
from loomwork.servers.viewer.server import viewing
from tests.support.helpers import run
from tests.support.toy_readers import ToyLanguage
from tests.support.toy_server import reciting
from tests.support.viewing import CHROMIUM, NUM_NODES, SHAPED, chromium

pytestmark = [
    pytest.mark.skipif(not CHROMIUM, reason="no chromium on PATH"),
    pytest.mark.asyncio(loop_scope="module"),
]
expect.set_options(timeout=60_000)  # it only keeps a broken test from hanging
shared_fixture = pytest_asyncio.fixture(scope="module", loop_scope="module")

SELECTED = ".card[aria-selected=true]"


@shared_fixture
async def window():
    async with chromium() as browser:
        yield await browser.new_page(viewport={"width": 1280, "height": 720})


@pytest_asyncio.fixture(loop_scope="module")
async def toy():
    async with ToyLanguage().running() as server:
        yield server


@pytest.fixture
def visit(window, tmp_path):
    @asynccontextmanager
    async def visit(address=""):
        """No visit may log an error, or ask any other server for anything."""
        seen = {"pageerror": [], "console": [], "request": []}
        listeners = {name: lambda event, name=name: seen[name].append(event) for name in seen}
        async with viewing(tmp_path, 0) as url:
            for name, listener in listeners.items():
                window.on(name, listener)
            try:
                await window.goto(url + address)
                yield window
            finally:
                for name, listener in listeners.items():
                    window.remove_listener(name, listener)
                await window.goto("about:blank")
        assert seen["pageerror"] == seen["console"] == []
        assert all(request.url.startswith(url) for request in seen["request"])

    return visit


async def test_rows_are_listed_searched_filtered_and_linked(toy, tmp_path, visit):
    prompts = [f"Row {n}: {'z' * (n % 10)}" for n in range(120)]
    await run(toy.job(search={"budget": 1}, generator={"max_tokens": 1}), prompts, tmp_path)
    async with visit() as page:
        numbers = page.locator(".item .number")
        await expect(page.locator("#done")).to_have_text("120 of 120 rows")
        await expect(page.locator("#prompt")).to_have_text(prompts[0])
        await expect(page.locator("#rates")).to_contain_text("tokens/s")
        await page.locator("#list").evaluate("list => list.scrollTo(0, 1e6)")
        await expect(numbers.last).to_have_text("#119")
        assert await numbers.count() < 30

        await page.keyboard.press("/")
        await page.keyboard.type("9: ZZ")
        await expect(page.locator("#count")).to_have_text("12 rows")
        await expect(page.locator(".item mark").first).to_have_text("9: zz")
        await page.locator(".item").nth(1).click()
        await expect(page.locator("#prompt")).to_have_text(prompts[19])
        await page.keyboard.press("j")
        await expect(page.locator("#prompt")).to_have_text(prompts[29])
        assert page.url.endswith("#row=29")

        await page.fill("#search", "")
        await expect(page.locator("#count")).to_have_text("120 rows")
        bar = page.locator("#bins button:enabled").last
        await bar.click()
        await expect(page.locator("#count")).to_have_text(
            (await bar.get_attribute("title")).split(": ")[1]
        )
        await expect(numbers.first).to_have_text(re.compile("9$"))
        await page.click("#range")
        await page.select_option("#sort", "worst")
        await expect(numbers.first).to_have_text(re.compile("0$"))


async def test_a_tree_shows_what_was_chosen_and_what_it_beat(toy, tmp_path, visit):
    job = toy.job(scorer={"questions": ["Good?", "Amazing?"]})
    job["search"] = {"strategy": "shuttle", "budget": 24}
    [record] = await run(job, ["Go"], tmp_path)
    tree, [result] = loomwork.read_tree(tmp_path, 0), record["results"]
    num_chosen = sum(node["state"] == "committed" for node in tree["nodes"])
    screened = next(node for node in tree["nodes"] if node["scores"] and node["score"] is None)
    async with visit() as page:
        await expect(page.locator(".response")).to_have_text(result["text"])
        await expect(page.locator(".response mark")).to_have_text(result["text"][-4:])
        for question, score in result["scores"].items():
            line = page.locator(".parts tr", has_text=question)
            await expect(line).to_contain_text(f"{abs(score):.2f}")
            await expect(line).to_contain_text("90%")
        tops = "cards => cards.map(card => card.offsetTop)"
        [top] = set(await page.locator(".card.chosen").evaluate_all(tops))
        assert min(await page.locator(".card.pruned").evaluate_all(tops)) >= top

        await page.locator(".card.start").click()
        await page.keyboard.press("ArrowRight")
        await page.keyboard.press("ArrowDown")
        await expect(page.locator(SELECTED)).to_contain_class("pruned")
        await expect(page.locator(".rivals tbody tr")).to_have_count(
            sum(node["parent"] == 0 for node in tree["nodes"])
        )
        await page.check("#hide-pruned")
        await expect(page.locator(".card")).to_have_count(num_chosen)

        await page.evaluate(f"location.hash = 'row=0&node={screened['node']}'")
        await expect(page.locator(SELECTED)).to_have_id(f"node-{screened['node']}")
        await expect(page.locator(".verdict")).to_contain_text("Screened out")


async def test_a_step_that_won_by_looking_ahead_says_so(toy, tmp_path, visit):
    await run(toy.job() | {"search": SHAPED}, ["lookahead"], tmp_path)
    async with visit("#row=0&node=3") as page:
        await expect(page.locator(".verdict")).to_contain_text("2nd of 2, but it led to 3.50")
        await page.locator(".rivals tr.pruned").click()
        await expect(page.locator(".verdict")).to_contain_text(
            "best of 2, but it led to 1.50 and the chosen step to 3.50"
        )
        await expect(page).to_have_url(re.compile("#row=0&node=1$"))


async def test_text_from_rows_and_models_stays_text(toy, tmp_path, visit):
    markup = "<img src=x onerror=alert(1)></div><script>alert(2)</script>&amp;"
    toy.write = reciting(markup, markup + "\u202eright\x1b[0m")
    job = toy.job(
        generator={"step_tokens": 100, "max_tokens": 100},
        scorer={"questions": [markup, "__proto__"]},
        search={"budget": 2},
    )
    await run(job, [markup, {markup: [markup, None], "id": 2**63 + 1}], tmp_path)
    async with visit() as page:
        await expect(page.locator(".response")).to_have_text(rf"{markup}\u202eright\u001b[0m")
        for place in ("#prompt", ".item", ".card.chosen:not(.start)", ".parts", ".rivals"):
            await expect(page.locator(place).first).to_contain_text(markup)
        assert "\u202e" not in await page.content()
        await page.keyboard.press("j")
        await expect(page.locator("#message pre")).to_contain_text(markup)
        await expect(page.locator("body")).to_contain_text(f'"id": {2**63 + 1}')
        await expect(page.locator("body script, img[src=x]")).to_have_count(0)


async def test_the_page_follows_a_resume_and_its_growing_trees(toy, tmp_path, visit, monkeypatch):
    monkeypatch.setattr(pulse, "_BEAT_SECONDS", 0.1)
    await run(toy.job(), ["one", {"wrong": 1}], tmp_path)
    may_go_on, steps = asyncio.Event(), itertools.count()

    async def hold_second_step(request, body):
        if body.get("n", 1) > 1 and next(steps):
            await may_go_on.wait()

    async with visit("#row=1") as page:
        await expect(page.locator("#message")).to_contain_text("This row failed")
        await expect(page.locator("#done")).to_contain_text("1 failed")
        toy.fault = hold_second_step
        resumed = asyncio.create_task(run(toy.job(), ["one", "two"], tmp_path))
        try:
            await expect(page.locator("#row-title")).to_contain_text("in progress")
            await expect(page.locator(".card.open")).to_have_count(2)
            await expect(page.locator("#state")).to_have_text("running")
            await expect(page.locator("#live a")).to_have_text(["#1"])
            await expect(page.locator("#done")).to_have_text("1 of 2 rows")
        finally:
            may_go_on.set()
            records = await resumed
        await expect(page.locator(".response")).to_have_text(records[1]["results"][0]["text"])
        await expect(page.locator("#state")).to_have_text("done")
        await expect(page.locator(".item")).to_have_count(2)
        await expect(page.locator("#live")).to_be_hidden()


async def test_routed_tokens_are_marked_in_the_text(toy, tmp_path, visit):
    await run(toy.job(scorer=[]) | {"search": SHAPED}, ["routed"], tmp_path)
    async with visit() as page:
        await expect(page.locator("#row-title")).to_contain_text("57% routed")
        assert await page.locator(".response").text_content() == "Hi 😀 you "
        await expect(page.locator(".tokens .route-m")).to_have_text(["OP"])
        await page.locator(".earlier").click()
        await expect(page.locator(".response mark .route-m")).to_have_text(["😀"])
        await expect(page.locator(".response mark .route-a")).to_have_text([" ", " you"])
        await expect(page.locator(".key")).to_contain_text("2 routed, agreed")
        await expect(page.locator("#scores")).to_be_hidden()


async def test_large_trees_draw_only_what_is_in_view(toy, tmp_path, visit):
    shapes = ["bushy", "deep", "wide"]
    records = await run(toy.job(scorer=[]) | {"search": SHAPED}, shapes, tmp_path)
    async with visit() as page:
        await expect(page.locator("#fold")).to_be_checked()
        folded = page.locator(".card:has(.more)").first
        node_id, place = await folded.get_attribute("id"), await folded.bounding_box()
        await folded.click()
        await expect(page.locator(f"#{node_id} .more")).to_have_count(0)
        assert await page.locator(SELECTED).bounding_box() == place
        await page.locator("#tree").press("End")
        await page.uncheck("#fold")
        for shape, record in zip(shapes, records, strict=True):
            await expect(page.locator("#prompt")).to_have_text(shape)
            await expect(page.locator("#row-title")).to_contain_text("5,000 nodes")
            assert await page.locator(".response").text_content() == record["results"][0]["text"]
            first = await page.locator(".card").last.element_handle()
            await page.locator("#minimap").click()
            await first.wait_for_element_state("hidden")
            assert await page.locator(".card").count() < 100
            await page.locator("#tree").press("End")
            await expect(page.locator(f"#node-{NUM_NODES}")).to_be_in_viewport()
            await page.keyboard.press("j")


async def test_the_answers_to_a_proposed_prompt_start_a_new_text(toy, tmp_path, visit):
    job = toy.job(prompter={"template": "{prompt}", "chat": False, "max_tokens": 6})
    [record] = await run(job | {"search": {"strategy": "propose"}}, ["Ask"], tmp_path)
    [result] = record["results"]
    async with visit() as page:
        await expect(page.locator(".response")).to_have_text(result["text"])
        await page.locator("#tree").press("ArrowRight")
        await page.locator("#tree").press("ArrowRight")
        await expect(page.locator(SELECTED)).to_contain_class("chosen")
        await expect(page.locator(".response")).to_have_text(
            result["details"]["answers"][0]["text"]
        )
