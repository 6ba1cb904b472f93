import pytest
from hypothesis import given
from hypothesis import strategies as st

from loomwork import Job, JobError, load_job
from loomwork.orchestrator.settings.ceilings import MAX_NODES
from loomwork.orchestrator.settings.search import BUILT_IN, SearchSettings

SIZES = [name for name, field in SearchSettings.model_fields.items() if field.annotation is int]
OTHERS = [f"generator.{name}" for name in ("max_tokens", "step_tokens", "max_in_flight")]
OTHERS += ["scorer.votes", "input.repeat", "local.replicas", "generator.launch.replicas"]


def job_with(strategy, settings):
    job = {"scorer": [{"questions": ["Q?"], "required": True}], "search": {"strategy": strategy}}
    return load_job(job | ({"prompter": {}} if strategy == "propose" else {}), settings.items())


@pytest.mark.parametrize("name", [*(f"search.{size}" for size in SIZES), *OTHERS])
def test_an_absurd_size_is_refused_by_its_name(name):
    for value in (10**12, 10**30, 10**400):
        with pytest.raises(JobError, match=rf"{name.split('.')[-1]}: must be at most [\d,]+$"):
            job_with("weave", {name: value})


@pytest.mark.parametrize(
    ("strategy", "settings", "message"),
    [
        ("shuttle", {"generator.max_tokens": 10**7}, "2,500,000 .* lower generator.max_tokens, or"),
        ("beam", {"search.beam_width": 10**5}, "lower search.beam_width or generator.max_tokens"),
        ("best_of_n", {"search.results": 200_000}, "limit is 1,000,000: lower search.results$"),
        ("propose", {"search.answers": 10**6}, "lower search.answers$"),
    ],
)
def test_a_default_budget_past_the_ceiling_is_refused_with_its_causes(strategy, settings, message):
    with pytest.raises(JobError, match=message):
        job_with(strategy, settings)


@pytest.mark.parametrize("strategy", ["weave", "beam", "particle", "mcts", "rollouts"])
def test_a_budget_that_is_only_a_cap_is_cut_to_the_ceiling(strategy):
    settings = {"generator.max_tokens": 65_536, "generator.step_delimiter": "\n\n"}
    assert job_with(strategy, settings | {"search.results": 8}).search.budget == MAX_NODES


@given(
    st.sampled_from(BUILT_IN),
    st.dictionaries(
        st.sampled_from([*(f"search.{size}" for size in SIZES), *OTHERS[:2]]),
        st.integers(0, 9).map(lambda power: 10**power),
        max_size=3,
    ),
)
def test_a_job_that_is_taken_can_be_read_back_from_a_run(strategy, settings):
    try:
        job = job_with(strategy, settings)
    except JobError:
        return
    assert job.search.budget <= MAX_NODES
    assert Job.model_validate(job.model_dump(mode="json")).search.budget == job.search.budget
