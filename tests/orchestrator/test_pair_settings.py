"""What a job may say about a pair."""

import pytest

import loomwork
from loomwork.orchestrator.job_file import load_writers
from loomwork.orchestrator.pair import read_pair
from tests.support.helpers import ROOT


def pair_of(**collaborate):
    job = {"generator": {"model": "small", "collaborate": {"large": "large"} | collaborate}}
    return read_pair(loomwork.load_job(job | {"search": {"strategy": "best_of_n"}}).generator)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "proxy"}, "needs untuned"),
        ({"router": "svm"}, "needs svm"),
        ({"threshold": 0.4}, 'threshold is for router = "threshold", and this is "always"'),
        ({"beta": 1}, 'beta is for method = "contrastive"'),
        ({"method": "contrastive", "alpha": 2}, "from 0 to 1"),
        ({"method": "contrastive", "beta": -2}, "beta"),
        ({"routr": "never"}, "router"),
        ({"router": "svm", "svm": "/nowhere.json"}, "cannot read the router"),
        ({"router": "svm", "svm": __file__}, "is not a router from `loomwork train-router`"),
    ],
)
def test_a_mistake_is_named(settings, message):
    with pytest.raises(loomwork.JobError, match=message):
        pair_of(**settings)


def test_a_name_changes_with_what_changes_the_text(tmp_path):
    def name_with(file, source):
        (tmp_path / file).write_text(source)
        return pair_of(router="python", function=f"{tmp_path / file}:f").name

    assert pair_of().name == pair_of(trace=True, draft_tokens=2).name
    assert pair_of(router="margin").name != pair_of(router="margin", threshold=0.2).name
    assert name_with("a.py", "f = any") == name_with("b.py", "f = any")
    assert name_with("a.py", "f = any") != name_with("a.py", "f = all")


def test_an_override_replaces_a_router_with_its_settings_and_a_server_needs_no_scorer(tmp_path):
    (job := tmp_path / "job.toml").write_text("""[generator]
model = "small"
collaborate = {large = "large", router = "threshold", threshold = 0.9}""")

    def threshold(**changes):
        overrides = [(f"generator.collaborate.{key}", value) for key, value in changes.items()]
        return load_writers(job, overrides).generator.collaborate.threshold

    assert [threshold(router=each) for each in ("threshold", "margin", "never")] == [0.9, 0.3, None]
    assert threshold(threshold=0.1, router="margin") == 0.1


def test_a_trace_that_would_be_empty_is_refused():
    with pytest.raises(loomwork.JobError, match="enumerate has none"):
        loomwork.load_job(
            ROOT / "examples/collaborate/speculative.toml", [("search", {"strategy": "enumerate"})]
        )


@pytest.mark.parametrize(
    "path", sorted((ROOT / "examples/collaborate").glob("*.toml")), ids=lambda path: path.stem
)
def test_every_example_loads_from_any_folder(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len(read_pair(loomwork.load_job(path).generator).members) >= 2
