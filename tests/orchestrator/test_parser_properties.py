"""Rubrics and templates: round trips, and what they make of any text at all."""

import math
import signal
from contextlib import contextmanager, suppress

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from loomwork import JobError, load_job
from loomwork.orchestrator.settings.rubric import parse_rubric
from loomwork.orchestrator.templates import Template

SYNTAX = ["==[", "]==", "=", "[", "]", "\n", "\r\n", " ", ";", ":", "{", "}", "{{", "}}", "(", ")"]
WORDS = ["Principle", "principle: ", "; Weight: ", "; Answer: ", "; Required: ", "; Min: ", "No"]
WORDS += ["Yes", "0", "1", "1e308", "nan", "-", "a", "{response}", "{preamble}", "{parent_q}"]
HEADINGS = ["\n==[PREAMBLE]==\n", "\n==[Principle: a", "]==\n{response}"]


def soup(pieces):
    return st.lists(st.sampled_from(pieces) | st.characters(), max_size=20).map("".join)


any_text = soup(SYNTAX + WORDS + HEADINGS)
names = st.sampled_from(["a", "b", "prompt", "first name", "é"])


@given(st.lists(st.tuples(names, st.text(st.characters(exclude_characters="{}")))), st.data())
def test_a_template_gives_back_its_texts_and_the_values_as_they_are(pairs, data):
    values = {name: data.draw(soup(["{a}", "{b}", "{", "}", "\\1"])) for name, _ in pairs}
    template = Template("".join(f"{{{name}}}{text}" for name, text in pairs))
    assert template.fields == values.keys()
    assert template.fill(values) == "".join(values[name] + text for name, text in pairs)
    assert values.get("a", "").join(template.fill_around("a", values)) == template.fill(values)


@given(any_text)
def test_a_template_with_no_values_is_its_source(source):
    assert Template(source).fill({}) == source


def write_rubric(preamble, principles):
    text = f"==[PREAMBLE]==\n{preamble}\n"
    for name, weight, wants_yes, least, words in principles:
        veto = "" if least is None else f"; Required: Yes; Min: {least!r}"
        answer = "Yes" if wants_yes else "No"
        text += f"\n==[Principle: {name}; Weight: {weight!r}; Answer: {answer}{veto}]==\n"
        text += "{preamble}" + words.replace("{", "{{").replace("}", "}}") + "{response}\n"
    return text


prose = soup([*"{}()=]:; \n", "{response}"]).filter(lambda t: "[" not in t and "\r" not in t)
titles = soup([*"[]={}: a"]).map(str.strip).filter(lambda t: t and not {*";\r\n"} & {*t})
finite = st.floats(allow_nan=False, allow_infinity=False)
principles = st.tuples(titles, st.floats(0, 1e300), st.booleans(), st.none() | finite, prose)


@given(prose, st.lists(principles, min_size=1, max_size=4, unique_by=lambda p: p[0]), any_text)
def test_a_rubric_that_is_written_out_reads_the_same(preamble, principles, response):
    criteria = parse_rubric(write_rubric(preamble, principles))
    for criterion, (*heading, words) in zip(criteria, principles, strict=True):
        assert [criterion.name, criterion.weight, criterion.wants_yes, criterion.least] == heading
        filled = criterion.template.fill({**criterion.values, "response": response})
        assert filled == preamble.strip() + words + response


@given(st.lists(st.sampled_from(["A", "A (principle 2)", "A (principle 3)"]), min_size=1))
def test_no_principle_is_lost_to_another_of_its_name(titles):
    criteria = parse_rubric(write_rubric("", [(title, 1, True, None, "") for title in titles]))
    assert len({criterion.name for criterion in criteria}) == len(titles)


@given(soup([*"{}() ", "{(}", "{)}"]).filter(lambda t: not any(s in t for s in ("{{", "}}", "\r"))))
def test_single_braces_in_a_rubric_stay_text(words):
    [criterion] = parse_rubric(f"==[Principle: A]==\n{{response}} {words} .")
    assert criterion.template.fill({**criterion.values, "response": ""}) == f" {words} ."


sections = st.tuples(soup(WORDS), any_text).map("\n==[Principle: a{0[0]}]==\n{0[1]}".format)
near_rubrics = st.lists(sections.map(lambda text: text + "{response}"), max_size=3).map("".join)


@settings(max_examples=500)
@given(any_text | near_rubrics)
@example("==[Principle: a; Weight: 1e308]==\n{response}\n" * 2)
@example("==[Principle: a; Weight: 0]==\n{response}\n")
def test_any_text_is_a_usable_rubric_or_is_refused(text):
    with suppress(ValueError):
        parse_rubric(text)
    with suppress(JobError):
        [scorer] = load_job({"scorer": [{"rubric_text": text}]}).scorer
        assert 0 < sum(criterion.weight for criterion in scorer.criteria) < math.inf
        assert all(each.name and "response" in each.template.names for each in scorer.criteria)


@contextmanager
def not_hanging():
    """The limit only keeps a broken test from hanging. It is of this process's own CPU time."""
    before = signal.signal(signal.SIGVTALRM, lambda *_: pytest.fail("it does not end"))
    signal.setitimer(signal.ITIMER_VIRTUAL, 10)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


@pytest.mark.parametrize("motif", [*SYNTAX, "a", "=[", "]=", "[ ", "principle ", "{a", "{a}"])
def test_a_long_run_of_any_syntax_is_read_and_filled(motif):
    """A pass from each of its places would take many minutes."""
    run = motif * 200_000
    with not_hanging():
        for text in (run, f"==[{run}", f"[{run}", f"==[principle{run}]=="):
            with suppress(ValueError):
                parse_rubric(text)
        parse_rubric(f"==[Principle: A]==\n{{response}}{{{run}")
        Template(run).fill({"a": "value " * 10})
