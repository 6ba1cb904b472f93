"""A pair's engine writes what a plain loop over the three models would."""

import json
import random
from collections import Counter

import pytest
import torch
from scipy.stats import chisquare

from loomwork.clients.errors import JobError, RequestRejected
from loomwork.clients.wire import ResponseFormat
from loomwork.servers.engine.pair import decoder
from loomwork.servers.engine.pair.pace import Cost, Pace
from tests.support.pairs import EOS, Trio, random_prompts, routing
from tests.support.tiny_models import save_tiny, sentencepiece_tokenizer

METHODS = ["oracle", "speculative", "contrastive", "proxy"]
PROMPTS = random_prompts(6)
SLOT_GIB = 2 * 2 * 2 * 8 * 4 / 2**30


@pytest.fixture(scope="module")
def trio(tmp_path_factory):
    return Trio(tmp_path_factory.mktemp("trio"))


def check_greedy(trio, hosted, sequences):
    for sequence in sequences:
        tokens, routes, logprobs = trio.greedy(
            hosted.settings, sequence.prompt, sequence.max_tokens
        )
        assert (sequence.output, routing(sequence)) == (tokens, routes)
        assert [pick.logprob for pick in sequence.picks] == pytest.approx(logprobs, abs=1e-3)


def num_computed(engine):
    load = engine.backend.load
    return load.num_prompt_tokens - load.num_shared_prompt_tokens


@pytest.mark.parametrize("router", ["always", "threshold", "margin"])
@pytest.mark.parametrize("method", METHODS)
def test_greedy_decoding_equals_the_plain_loop(trio, method, router):
    hosted = trio.load(method=method, router=router)
    sequences = hosted.write(PROMPTS, max_tokens=16)
    # Branches from the middle of what is cached, and the same again.
    sequences += hosted.write([s.tokens[:-5] for s in sequences] + PROMPTS, max_tokens=9)
    check_greedy(trio, hosted, sequences)
    assert set("".join(map(routing, sequences))) == set("am" if router == "always" else "sam")


@pytest.mark.parametrize(
    ("settings", "model"),
    [
        ({"method": "contrastive", "beta": 0}, "large"),
        ({"method": "proxy", "alpha": 0}, "large"),
        ({"method": "proxy", "large": "untuned"}, "small"),
        ({"method": "contrastive", "beta": -1, "alpha": 0}, "small"),
        *(({"method": method, "router": "never"}, "small") for method in METHODS),
    ],
)
def test_the_limiting_cases_equal_one_model_alone(trio, settings, model):
    hosted = trio.load(**settings)
    before = num_computed(hosted.large)
    for sequence in hosted.write(PROMPTS, max_tokens=12):
        assert sequence.output == trio.alone(model, sequence.prompt, 12)
    assert (num_computed(hosted.large) == before) == ("router" in settings)


@pytest.mark.parametrize("small", ["small", "large"])  # the second has every draft accepted
@pytest.mark.parametrize("draft_tokens", [0, 1, 2, 5, 64])
def test_greedy_speculation_equals_the_large_model_wherever_it_stops(trio, draft_tokens, small):
    hosted = trio.load(small=small, draft_tokens=draft_tokens)
    for prompt in PROMPTS[:2]:  # the first has one token
        whole = trio.alone("large", prompt, 12)
        assert len(whole) == 12
        for length in range(1, 13):
            [sequence] = hosted.write([prompt], max_tokens=length)
            assert (sequence.output, sequence.finish_reason) == (whole[:length], "length")
        for token_id in whole:
            hosted.pair.backend._decoder._eos_token_ids = [token_id]
            [sequence] = hosted.write([prompt], max_tokens=12)
            assert sequence.output == whole[: whole.index(token_id) + 1]
            assert sequence.finish_reason == "stop"
        hosted.pair.backend._decoder._eos_token_ids = [EOS]


def test_a_stop_string_ends_a_response_inside_an_accepted_draft(trio):
    hosted, letters = trio.load(small="large", draft_tokens=8), tuple(range(260, 286))
    fields = {"max_tokens": 12, "allowed_token_ids": letters}
    [whole] = hosted.write([[5]], **fields)
    for end in range(2, 13):
        stop = whole.text.text[end - 2 : end]
        [ours], [theirs] = (
            hosted.write([[5]], engine=engine, stop=stop, **fields)
            for engine in (hosted.pair, hosted.large)
        )
        assert (ours.output, ours.text.text) == (theirs.output, theirs.text.text)
        assert ours.text.stop_reason == stop


def filtered(logits, temperature, top_k=0, top_p=1.0):
    values, token_ids = (logits.double() / temperature).softmax(-1).sort(descending=True)
    values = values[: top_k or None] / values[: top_k or None].sum()
    values = values[values.cumsum(0) - values < top_p]
    return dict(zip(token_ids.tolist(), (values / values.sum()).tolist(), strict=False))


@pytest.mark.parametrize(
    ("settings", "sampling"),
    [
        ({"draft_tokens": 1}, {"temperature": 1.5, "top_k": 3}),
        ({}, {"temperature": 0.8, "top_p": 0.7}),
        ({}, {"temperature": 0.5}),
        ({"router": "threshold"}, {"temperature": 1.5, "top_k": 3}),
        ({"router": "never"}, {"temperature": 1.5, "top_k": 3}),
        ({"method": "contrastive"}, {"temperature": 2.0, "top_k": 3}),
        ({"method": "proxy", "draft_tokens": 2}, {"temperature": 1.5, "top_k": 3}),
    ],
)
def test_sampled_texts_follow_the_methods_distribution(trio, settings, sampling):
    hosted, prompt, n = trio.load(**settings), PROMPTS[1], 3000
    expected = {(): float(n)}
    for _ in range(3):
        expected = {
            (*text, token_id): count * share
            for text, count in expected.items()
            if EOS not in text
            for token_id, share in filtered(
                trio.next_logits(hosted.settings, [*prompt, *text])[0], **sampling
            ).items()
            if count * share > 10
        }
    hosted.pair.backend._max_drafts = hosted.pair._room = hosted.pair._max_room = 4 * n
    sequences = hosted.write([prompt], n=n, max_tokens=3, seed=0, **sampling)
    counts = Counter(tuple(each.output) for each in sequences)
    seen, wanted = [counts[text] for text in expected], list(expected.values())
    assert len(wanted) > 5
    if (rest := n - sum(wanted)) > 1e-6:
        seen, wanted = [*seen, n - sum(seen)], [*wanted, rest]
    assert chisquare(seen, wanted).pvalue > 0.001


def test_sampled_tokens_mismatch_only_as_far_as_the_distributions_differ(trio):
    prompt, n = PROMPTS[2], 3000
    sequences = trio.load().write([prompt], n=n, max_tokens=1, temperature=1, seed=0)
    p, q = (trio.logits(name, tuple(prompt)).softmax(-1) for name in ("large", "small"))
    distance = (p - q).abs().sum().item() / 2
    assert 0.1 < distance < 0.9
    assert "".join(map(routing, sequences)).count("m") / n == pytest.approx(distance, abs=0.03)


@pytest.mark.parametrize("router", ["always", "margin"])
def test_a_seeded_text_depends_on_no_draft_length_pace_batch_or_trace(trio, router):
    fields = {"max_tokens": 24, "temperature": 1, "top_k": 20, "repetition_penalty": 1.3, "seed": 4}

    def written(draft_tokens, prompts, pace=None, **more):
        hosted = trio.load(router=router, draft_tokens=draft_tokens)
        hosted.pair.backend.pace = pace or hosted.pair.backend.pace
        first, *_ = hosted.write(prompts, **fields, **more)
        return first.output, routing(first)

    expected = written(0, PROMPTS[:1])
    assert written(7, PROMPTS) == written(3, PROMPTS, trace_top_k=10) == expected
    assert written(5, PROMPTS, Pace(Cost(1, 0.1), Cost(20, 1))) == expected


def test_a_penalty_counts_drafted_tokens_as_the_large_model_alone_would(trio):
    hosted, fields = trio.load(), {"max_tokens": 30, "repetition_penalty": 5.0}
    ours, theirs = (hosted.write(PROMPTS, engine=e, **fields) for e in (hosted.pair, hosted.large))
    assert [each.output for each in ours] == [each.output for each in theirs]


def test_contrastive_decoding_has_a_token_when_the_only_plausible_one_is_held_back(trio):
    hosted = trio.load(method="contrastive", alpha=1.0)
    best, second = trio.logits("large", (7,)).topk(2).indices.tolist()
    hosted.pair.backend._decoder._eos_token_ids = [best]
    [sequence] = hosted.write([[7]], max_tokens=1, min_tokens=1, temperature=1, logprobs=5)
    assert sequence.output == [second]
    assert set(sequence.picks[0].others) == {best, second}


@pytest.mark.parametrize(
    ("settings", "most_passes"),
    [({"small": "large"}, 5), ({"method": "oracle", "router": "threshold"}, 29)],
)
def test_no_token_is_computed_twice_and_the_large_model_is_seldom_run(trio, settings, most_passes):
    hosted, passes = trio.load(**settings), []
    forward = hosted.large.backend._forward
    hosted.large.backend._forward = lambda ids, *rest: (
        passes.append(len(ids)) or forward(ids, *rest)
    )
    if "small" in settings:  # one engine plays both parts, so only passes over drafts are counted
        hosted.write([PROMPTS[0]], max_tokens=30, min_tokens=30)
        assert [size for size in passes if size > 1] == [6] * most_passes
    else:
        [sequence] = hosted.write([PROMPTS[0]], max_tokens=30, min_tokens=30)
        assert sum(passes) == len(routing(sequence).rstrip("s"))
        assert len(passes) == 30 - routing(sequence).count("s") <= most_passes


def test_rejected_drafts_leave_the_cache(trio):
    hosted = trio.load()
    [sequence] = hosted.write([PROMPTS[1]], max_tokens=40, min_tokens=40)
    assert routing(sequence).count("m") > 5
    for member in (hosted.small, hosted.large):
        path = member.backend._batcher.trie.root.children[PROMPTS[1][0]]
        assert (path.tokens, path.children) == (sequence.tokens[:-1], {})


def test_a_full_batch_drafts_less_than_a_lone_sequence(trio):
    def waste(prompts):
        hosted = trio.load()
        hosted.pair.backend.pace = Pace(Cost(1, 0.05), Cost(20, 1))
        before = num_computed(hosted.large)
        sequences = hosted.write(prompts, max_tokens=40, min_tokens=40)
        return (num_computed(hosted.large) - before) / sum(len(x.tokens) - 1 for x in sequences)

    assert waste([[token] for token in range(10, 210)]) < 1.1 < waste([[10]])


@pytest.mark.parametrize("method", ["speculative", "proxy"])
def test_a_small_cache_with_cancellations_and_the_members_own_work(trio, method):
    hosted, rng = trio.load(70 * SLOT_GIB, method=method, router="margin"), random.Random(0)
    hosted.large._room = hosted.large._max_room = 4  # so that a read spans several steps
    kept, own = [], []
    for prompt in [*PROMPTS, *PROMPTS]:
        kept += hosted.start([prompt, prompt[:2], prompt], max_tokens=14)
        own += hosted.start([prompt], engine=hosted.large, max_tokens=8)
        for _ in range(rng.randrange(12)):
            hosted.step()
        hosted.pair.backend.remove(kept.pop(rng.randrange(len(kept))))
    kept += hosted.write([[7]])
    check_greedy(trio, hosted, kept)
    assert all(each.output == trio.alone("large", each.prompt, 8) for each in own)


def test_requests_with_a_common_prefix_run_together_in_a_small_cache(trio):
    hosted = trio.load(500 * SLOT_GIB, method="oracle")
    hosted.start([[*range(10, 160), token] for token in range(10, 26)], max_tokens=10)
    hosted.step()
    assert len(hosted.pair.backend.load.running) == 16


@pytest.mark.parametrize(("size", "is_evicted"), [(150, False), (300, True)])
def test_a_members_own_work_evicts_a_text_only_if_it_could_not_run_otherwise(
    trio, size, is_evicted
):
    hosted, rng, own = trio.load(400 * SLOT_GIB, method="oracle"), random.Random(0), []
    before = num_computed(hosted.large)
    [sequence] = hosted.start([list(range(10, 160))], max_tokens=8)
    while not sequence.is_over:
        if sum(not each.is_over for each in own) < 2:
            prompt = [200 + len(own), *rng.choices(range(10, 280), k=size - 1)]
            own += hosted.start([prompt], engine=hosted.large, max_tokens=1)
        hosted.step()
    while hosted.step():
        pass
    check_greedy(trio, hosted, [sequence])
    assert (num_computed(hosted.large) - before - size * len(own) > 157) == is_evicted


def test_running_out_of_memory_makes_rounds_smaller_and_changes_no_text(trio, monkeypatch):
    hosted, combine, failures = trio.load(), decoder.combine, []

    def within_memory(settings, drafts, *rest):
        if len(drafts) > 4:
            failures.append(len(drafts))
            torch.empty(2**60, dtype=torch.uint8)
        return combine(settings, drafts, *rest)

    monkeypatch.setattr(decoder, "combine", within_memory)
    check_greedy(trio, hosted, hosted.write(PROMPTS, max_tokens=10))
    assert failures


@pytest.mark.parametrize("broken", ["small", "large"])
def test_a_prompt_that_gives_nan_fails_alone(trio, broken):
    hosted = trio.load(method="contrastive", draft_tokens=3)
    getattr(hosted, broken).backend._forward._embed.weight.data[3] = torch.nan
    bad, *good = hosted.write([[5, 3], *PROMPTS[:2]], max_tokens=6)
    assert "NaN" in bad.error
    check_greedy(trio, hosted, good)


def test_a_trace_has_both_models_at_every_position_routed_or_not(trio):
    hosted = trio.load(router="threshold")
    [sequence] = hosted.write([PROMPTS[2]], max_tokens=20, trace_top_k=12)
    check_greedy(trio, hosted, [sequence])
    assert set(routing(sequence)) == set("sam")
    for i, pick in enumerate(sequence.picks):
        traced = json.loads(pick.trace)
        assert traced["token_id"] == pick.token_id
        assert (traced["routed"], traced["mismatched"]) == (pick.route != "s", pick.route == "m")
        for name in ("small", "large"):
            top = (
                trio.logits(name, (*sequence.prompt, *sequence.output[:i])).log_softmax(-1).topk(12)
            )
            assert traced[name]["token_ids"] == top.indices.tolist()
            assert traced[name]["logprobs"] == pytest.approx(top.values.tolist(), abs=1e-3)


def test_a_users_router_sees_all_probabilities_and_its_fault_fails_one_sequence(trio, tmp_path):
    unlucky = trio.logits("small", (9,)).softmax(-1)[-1].item()
    (tmp_path / "mine.py").write_text(f"""
def unsure(probabilities):
    if abs(probabilities[299] / {unlucky} - 1) < 1e-4:
        return 1 / 0
    return probabilities.max() < 0.5

def vague(probabilities): ...
""")
    hosted = trio.load(router="python", function=f"{tmp_path}/mine.py:unsure")
    bad, *good = hosted.write([[9], *PROMPTS], max_tokens=10)
    assert "the router unsure raised ZeroDivisionError" in bad.error
    check_greedy(trio, trio.load(router="threshold"), good)
    [bad] = trio.load(router="python", function=f"{tmp_path}/mine.py:vague").write([[9]])
    assert "returned a NoneType" in bad.error


def test_a_routers_neighbour_is_never_taken_for_another_module(trio, tmp_path):
    def load(folder, module):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / f"{module}.py").write_text("ANSWER = True")
        (tmp_path / folder / "r.py").write_text(f"import {module}\nf = lambda p: {module}.ANSWER")
        return trio.load(router="python", function=f"{tmp_path / folder}/r.py:f")

    for _ in range(2):
        assert "s" not in routing(*load("a", "router_helper").write([[9]]))
    for module in ("router_helper", "random"):
        with pytest.raises(JobError, match=f"another module called {module}"):
            load("b", module)


def test_output_sizes_that_differ_by_padding_are_cut(trio):
    model = save_tiny(trio.folder / "padded", "llama")
    model.resize_token_embeddings(320, mean_resizing=False)
    model.lm_head.weight.data[:300] = trio.models["large"].lm_head.weight
    model.lm_head.weight.data[300:] = 10 * torch.randn(20, 32)  # it would win, were it not cut
    model.save_pretrained(trio.folder / "padded")
    hosted = trio.load(large="padded", method="contrastive")
    check_greedy(trio, hosted, hosted.write(PROMPTS, max_tokens=8))


def test_a_json_schema_is_refused(trio):
    with pytest.raises(RequestRejected, match="cannot be used with a collaborating pair"):
        trio.load(method="oracle").start(PROMPTS, response_format=ResponseFormat("json_object"))


def test_other_tokenizers_and_models_off_the_trie_are_refused(trio):
    tokenizer = sentencepiece_tokenizer()
    tokenizer.add_tokens(["<think>"])
    save_tiny(trio.folder / "other", "llama", tokenizer)
    with pytest.raises(JobError, match=r"tokenizers differ: token 287 is None .* '<think>'"):
        trio.load(large="other")
    save_tiny(trio.folder / "bloom", "bloom")
    with pytest.raises(JobError, match=r"cannot be in a pair.*its type is bloom"):
        trio.load(large="bloom")
