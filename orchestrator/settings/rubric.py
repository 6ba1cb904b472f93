"""MiniHF's rubric files. A fault is a ValueError, since they are read as a job is checked."""

import math
import os
import re
from pathlib import Path

from loomwork.orchestrator.settings.criterion import Criterion, check_weights
from loomwork.orchestrator.templates import Template

_HEADING = re.compile(r"^[^\S\n]*=+\[(.*)\]=+.*$", re.MULTILINE)
_PRINCIPLE = re.compile(r"\[\s*principle\s*:.*", re.IGNORECASE)
# MiniHF fills a body with str.format. Its doubled braces become fields that hold one brace.
_BRACES = re.compile(r"\{\{|\}\}|\{(?:\w+|[()])\}")
_BRACE_FIELDS = {"{{": "{(}", "}}": "{)}", "{(}": "{(}({)}", "{)}": "{(}){)}"}
_BRACE_VALUES = {"(": "{", ")": "}"}
_DEFAULTS = {"principle": "", "weight": "1", "answer": "yes", "required": "no", "min": "0"}
_WORDS = {"yes": True, "no": False}
_EXAMPLE = "==[Principle: name; Weight: 0.7; Answer: No]=="


def read_rubric(path: str) -> str:
    try:
        file = Path(os.path.expanduser(path))  # noqa: PTH111  (this one never raises)
        return file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ValueError(f"cannot read the rubric {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def parse_rubric(text: str) -> list[Criterion]:
    before, *pieces = _HEADING.split(text.replace("\r\n", "\n"))
    sections = list(zip(pieces[::2], map(str.strip, pieces[1::2]), strict=True))
    if stray := next(filter(None, map(_PRINCIPLE.search, [before, *pieces[1::2]])), None):
        raise ValueError(f"the rubric's heading {stray[0]} must be a line such as {_EXAMPLE}")
    has_preamble = sections and not re.search(r"principle\s*:", sections[0][0], re.IGNORECASE)
    if not has_preamble and (before.strip() or not sections):  # or else it is a title
        raise ValueError("a rubric must begin with a heading, such as ==[PREAMBLE]==")
    preamble = sections.pop(0)[1] if has_preamble else ""
    if not sections:
        raise ValueError(f"the rubric has no section such as {_EXAMPLE}")
    criteria: dict[str, Criterion] = {}
    for number, (heading, body) in enumerate(sections, 1):
        name, weight, wants_yes, least = _parse_heading(heading)
        template = Template(_BRACES.sub(lambda found: _BRACE_FIELDS.get(found[0], found[0]), body))
        if "response" not in template.names:
            raise ValueError(f"the rubric's principle {name!r} needs {{response}}")
        while name in criteria:
            name += f" (principle {number})"
        values = {"preamble": preamble, "parent_q": "", **_BRACE_VALUES}
        criteria[name] = Criterion(name, template, values, weight, wants_yes, least)
    check_weights(criteria.values())
    return list(criteria.values())


def _parse_heading(heading: str) -> tuple[str, float, bool, float | None]:
    """The name, the weight, whether yes is wanted, and the least score if it is a veto."""
    fields = dict(_DEFAULTS)
    for field in filter(str.strip, heading.split(";")):
        key, _, value = field.partition(":")
        fields[key.strip().lower()] = value.strip()
    name, weight, least = fields["principle"], _number(fields["weight"]), _number(fields["min"])
    wants_yes, is_required = (_WORDS.get(fields[key].lower()) for key in ("answer", "required"))
    if len(fields) > len(_DEFAULTS) or not name or wants_yes is None or not 0 <= weight < math.inf:
        raise ValueError(
            f"the rubric's heading ==[{heading}]== must be like {_EXAMPLE}, with a weight of 0 or "
            "more and an answer of Yes or No"
        )
    if is_required is None or not math.isfinite(least) or (least and not is_required):
        raise ValueError(
            f"in the rubric's heading ==[{heading}]==, a veto is written Required: Yes, and may "
            "have a number such as Min: 1.5"
        )
    return name, weight, wants_yes, least if is_required else None


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
