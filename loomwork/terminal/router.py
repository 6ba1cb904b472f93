"""The report of `loomwork train-router` for people."""

from loomwork.orchestrator.svm_training import Report


def describe(report: Report) -> str:
    def share(value: float | None) -> str:
        return "unknown" if value is None else f"{value:.1%}"

    lines = [
        ("trained on", f"{report.training_tokens:,} tokens of {report.training_rows:,} rows"),
        ("held out", f"{report.tokens:,} tokens of {report.rows:,} rows"),
        ("accuracy", f"{share(report.accuracy)}; balanced, {share(report.balanced_accuracy)}"),
        ("disagree", f"{share(report.disagreeing)} of the tokens"),
        ("routed", f"{share(report.routed)}, with {share(report.recall)} of the disagreements"),
        ("agreement", f"{share(report.agreement)} with the large model, after routing"),
    ]
    return "\n".join(f"{name:<10} {text}" for name, text in lines)
