"""`loomwork status` for people."""

from typing import Any

from loomwork.clients.text import one_line


def describe(status: dict[str, Any]) -> str:
    rows, usage, job = status["rows"], status["usage"], status["job"]
    total = "" if rows["total"] is None else f" of {rows['total']:,}"
    rejected = f" and {rows['rejected']:,} rejected" if rows["rejected"] else ""
    lines = [
        ("state", status["state"]),
        ("rows", f"{rows['done']:,}{total} done, {rows['failed']:,} of them failed{rejected}"),
        ("started", f"{rows['started']:,} more"),
        ("nodes", f"{status['nodes']:,}"),
        ("tokens", _tokens(usage)),
    ]
    if counts := status["collaboration"]:
        routed, mismatched = (
            f"{counts[name]:,} {name} ({counts[name] / counts['tokens']:.0%})"
            for name in ("routed", "mismatched")
        )
        lines.append(("pair", f"{counts['tokens']:,} tokens, {routed}, {mismatched}"))
    if job:
        generator = _writer(job["generator"])
        lines.append(("search", f"{job['search']['strategy']}, budget {job['search']['budget']}"))
        lines.append(("generator", generator))
        if job["prompter"]:
            lines.append(("prompter", _writer(job["prompter"]) or generator))
        judges = [scorer for scorer in job["scorer"] if scorer["kind"] == "questions"]
        lines += [("judge", judge["model"] or generator) for judge in judges]
        if (shard := job["input"].get("shard", "0/1")) != "0/1":
            lines.append(("shard", shard))
    for name, spent in status["models"].items():
        cost = "" if spent["cost"] is None else f", cost {spent['cost']:,.4f}"
        lines.append(("spent", f"{name}: {_tokens(spent)}{cost}"))
    lines += [("failed", f"row {each['row']}: {each['error']}") for each in status["failures"]]
    return "\n".join(f"{name:<10} {one_line(text)}" for name, text in lines)


def _writer(role: dict[str, Any]) -> Any:
    if pair := role["collaborate"]:
        return f"{role['model']} with {pair['large']} ({pair['method']}, router {pair['router']})"
    return role["model"]


def _tokens(usage: dict[str, Any]) -> str:
    return f"{usage['generated_tokens']:,} generated, {usage['prompt_tokens']:,} prompt"
