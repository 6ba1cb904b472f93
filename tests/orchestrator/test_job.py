import pytest
from hypothesis import given
from hypothesis import strategies as st

from loomwork import JobError, load_job
from loomwork.orchestrator.job_file import parse_override
from loomwork.orchestrator.templates import Template
from tests.support.helpers import ROOT


def job_with(*settings):
    return load_job({"scorer": [{"questions": ["Q?"]}]}, map(parse_override, settings))


def test_set_reaches_any_setting_with_or_without_quotes():
    job = job_with(
        "seed=3",
        "generator.model=org/name",
        "generator.temperature=1",
        'generator.stop=["a=b"]',
        "input.template={topic}: {prompt}",
        "scorer.chat=false",
        "scorer.1.questions=['R?']",
    )
    assert (job.seed, job.generator.model, job.generator.stop) == (3, "org/name", ["a=b"])
    assert job.input.template == "{topic}: {prompt}"
    assert [(s.chat, s.questions) for s in job.scorer] == [(False, ["Q?"]), ("auto", ["R?"])]


def test_search_sizes_follow_from_max_tokens():
    assert job_with().search.budget == 64
    assert job_with("generator.max_tokens=65").search.budget == 24
    assert job_with("search.results=2", "search.strategy=weave").search.beam_width == 2
    assert load_job({"search": {"strategy": "best_of_n"}}).search.budget == 1


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("search.budgte=3", "search: unknown setting 'budgte'; did you mean 'budget'"),
        ("generator.budget=3", "did you mean 'search.budget'"),
        ("serach.budget=3", "did you mean 'search'"),
        *(
            (f"search.{name}=0", f"search.{name}: must be greater than or equal to 1")
            for name in ("budget", "round_budget", "n_expand", "beam_width", "max_lookahead")
        ),
        ("search.temperature=nan", "finite"),
        ("search.strategy=wave", "did you mean 'weave'"),
        ("search.budget=true", "valid integer"),
        ("generator.min_tokens=999", "above max_tokens"),
        ("generator.servers=http://a", "must be a list"),
        ("generator.servers=['localhost:8000']", "is not a URL"),
        ("input.chat=yes", 'input.chat: must be true, false or "auto"$'),
        ("scorer.template={question}", "needs {response}"),
        ("scorer.5.weight=1", "next new scorer is number 1"),
        ("scorer.max_in_flight=1", "set generator.max_in_flight"),
        ("scorer=[]", "shuttle needs a scorer"),
        ("budget", "KEY=VALUE"),
        ("scorer.weight=a", r"^scorer\.0\.weight: must be a valid number$"),
        ("scorer=[1]", r"^scorer\.0: must be a section of settings$"),
        ("scorer.kind=pyton", "^scorer.0.kind: must be one of 'questions', .*'python'$"),
        ("scorer.function=a.py:b", 'needs kind = "python"'),
        ("scorer=[{kind='python'}]", "^scorer.0.function: Field required$"),
        ("scorer=[{kind='python', function='a.py'}]", "must be a file and a name in it"),
        ("scorer.launch.replicas=2", "set generator.launch"),
        ("generator.launch.replicas=2", "generator.launch needs generator.model"),
        ("generator={launch={}, servers=['http://a']}", "both launch and servers"),
        ("generator.launch={gpus=3, tensor_parallel=2}", "gpus must be a multiple"),
        ("generator.launch.flags=--host 0.0.0.0", "leave out --host"),
        ("generator.launch.flags=--hf_token=x", "as HF_TOKEN$"),
        ("generator.launch.flags=['--seed 1']", "two items"),
        ("generator.launch.env.CUDA_VISIBLE_DEVICES='0'", "set gpus"),
        ("generator.flags=[]", "did you mean 'generator.launch.flags'"),
    ],
)
def test_a_mistake_is_named(setting, message):
    with pytest.raises(JobError, match=message):
        job_with(setting)


def test_a_password_in_a_url_is_refused_and_not_repeated():
    with pytest.raises(JobError, match="no password") as caught:
        job_with("generator.servers=['http://me:hunter2@127.0.0.1']")
    assert "hunter2" not in str(caught.value)


def test_a_job_file_saved_on_windows_is_the_same_job(tmp_path):
    clean = ROOT / "scripts/benchmarks/standard.toml"
    (tmp_path / "job.toml").write_text(clean.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert load_job(tmp_path / "job.toml") == load_job(clean)


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.toml")), ids=lambda p: p.name)
def test_every_example_job_loads(path):
    assert load_job(path).scorer


@given(st.text("{}ab"), st.text("{}ab"))
def test_a_template_is_filled_in_one_pass(a, b):
    template = Template('{a}|{"k": {b}}|{}|{a b}|{')
    assert template.fill({"a": a, "b": b}) == a + '|{"k": ' + b + "}|{}|{a b}|{"
    assert template.names == {"a", "b"}
