"""Results do not depend on batching, chunking, lanes or the pressure on memory."""

import re
import threading
import time
from dataclasses import replace
from functools import cache

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from loomwork.clients.wire import ClassifyRequest, CompletionRequest
from loomwork.orchestrator.settings.models import LoadSettings
from loomwork.servers.engine import attention
from loomwork.servers.engine.assembly import model_engine
from loomwork.servers.engine.attention import TreeAttention
from loomwork.servers.engine.cohort import Cohort
from loomwork.servers.engine.hardware import detect
from loomwork.servers.engine.loading import load
from loomwork.servers.routes import classify, completions
from tests.support.engines import (
    check_a_tree_workload,
    check_sequences,
    finish,
    generate,
    load_one,
    plain_forward,
    ragged_prompts,
)
from tests.support.helpers import MODEL
from tests.support.tiny_models import save_tiny

SLOT_BYTES = 30 * 2 * 3 * 64 * 4
TINY_SLOT_GIB = 2 * 2 * 2 * 8 * 4 / 2**30


@pytest.fixture(scope="module")
def real():
    return load(MODEL, LoadSettings(dtype="float32"), detect())


def engine_for(model, num_slots=2000, **hardware):
    return model_engine(model, replace(detect(), **hardware), lambda _: num_slots * SLOT_BYTES)


def test_a_real_model_matches_whatever_the_chunking_and_eviction(real, reference, subtests):
    remembered = cache(reference)  # the samples are seeded, so each engine should write the same
    for num_slots, step, num_lanes in [(2000, 1024, 1), (2000, 1024, 3), (150, 16, 1)]:
        sizes = {"max_step_tokens": step, "max_sequences": step, "num_lanes": num_lanes}
        with subtests.test(num_slots=num_slots, **sizes):
            engine = engine_for(real, num_slots, **sizes)
            check_a_tree_workload(engine, lambda ids: remembered(tuple(ids)), longest=100)


def test_a_seeded_sequence_is_the_same_alone_and_in_a_batch(real):
    prompt = [6403, 1980, 253, 655]
    [alone] = generate(engine_for(real), [prompt], seed=1)
    others = [[token] * 5 for token in range(100, 220)]
    crowd = generate(engine_for(real, num_lanes=2), [prompt, [*prompt, 4], *others], seed=1)
    assert crowd[0].output == alone.output


def test_a_sliding_window_bounds_the_cache(tmp_path):
    model = save_tiny(tmp_path, "mistral")
    engine = load_one(tmp_path, 40 * TINY_SLOT_GIB)
    assert (engine.backend.num_slots, engine.context_tokens) == (40, 512)
    check_sequences(generate(engine, ragged_prompts(), max_tokens=100), plain_forward(model))


def test_sequences_that_outgrow_the_cache_together_take_turns(tmp_path):
    model = save_tiny(tmp_path, "llama")
    engine = load_one(tmp_path, 600 * TINY_SLOT_GIB)
    sequences = generate(engine, [[7], [8]], max_tokens=400)
    assert engine.backend.load.num_prompt_tokens > 256  # one was admitted a second time
    check_sequences(sequences, plain_forward(model))


def run_out_of_memory():
    torch.empty(2**60, dtype=torch.uint8)


def test_a_step_that_runs_out_of_memory_shrinks_and_goes_on(tmp_path, monkeypatch):
    model, attend, failures = save_tiny(tmp_path, "llama"), TreeAttention.__call__, []

    def within_memory(self, layer, queries, *rest):
        if layer == 1 and len(queries) > 30:
            failures.append(len(queries))
            run_out_of_memory()
        return attend(self, layer, queries, *rest)

    monkeypatch.setattr(TreeAttention, "__call__", within_memory)
    check_a_tree_workload(load_one(tmp_path), plain_forward(model))
    assert failures


def test_a_prompt_that_can_never_be_computed_fails_alone(tmp_path, monkeypatch):
    model, compute = save_tiny(tmp_path, "bloom"), Cohort.compute

    def within_memory(self):
        logits = compute(self)
        if sum(len(each.prompt) + len(each.picks) for each in self.rows) > 90:
            run_out_of_memory()
        return logits

    monkeypatch.setattr(Cohort, "compute", within_memory)
    sequences = generate(load_one(tmp_path), ragged_prompts())
    assert "not enough memory to compute a prompt of 190 tokens" in sequences.pop(2).error
    check_sequences(sequences, plain_forward(model))


def test_a_prompt_that_gives_nan_fails_alone(tmp_path):
    model = save_tiny(tmp_path, "llama", initializer_range=0.1)
    model.model.embed_tokens.weight.data[3] = 1e6
    model.save_pretrained(tmp_path)
    bad, *good = generate(load_one(tmp_path, dtype="float16"), [[5, 3] * 70, [5, 6], [7]])
    assert re.search(r"NaN on \w+, float16", bad.error)
    check_sequences(good, plain_forward(model), 0.02)


def test_a_prompt_that_the_model_refuses_fails_alone(tmp_path):
    model = save_tiny(tmp_path, "t5", head=AutoModelForSequenceClassification)
    engine = load_one(tmp_path)
    request = ClassifyRequest(input=[[5, 6, 2], [5, 6], [7, 2]])  # it needs an EOS, which is 2
    first, bad, last = finish(engine, classify.to_sequences(request, engine))
    assert "cannot compute this prompt" in bad.error
    for each in (first, last):
        expected = model(torch.tensor([each.prompt])).logits[0].tolist()
        assert each.class_logits == pytest.approx(expected, abs=1e-3)


def test_new_requests_do_not_starve_a_running_one_on_the_plain_path(tmp_path):
    save_tiny(tmp_path, "bloom")
    engine = load_one(tmp_path)

    def start(max_tokens):
        request = CompletionRequest([5], max_tokens=max_tokens, min_tokens=max_tokens)
        [sequence] = completions.begin(request, engine).sequences
        engine.backend.add(sequence)
        engine.step()
        return sequence

    running = start(5)
    for _ in range(10):
        start(1)
    assert running.finish_reason == "length"


def test_a_lane_waits_for_the_keys_of_a_slower_one_and_shares_its_failure(tmp_path, monkeypatch):
    model, write, faults = save_tiny(tmp_path, "llama"), attention.write, [run_out_of_memory]

    def write_late(*arguments):
        if threading.current_thread().name.startswith("lane 0"):
            time.sleep(0.05)
            if faults:
                faults.pop()()
        write(*arguments)

    monkeypatch.setattr(attention, "write", write_late)
    engine = engine_for(
        load(str(tmp_path), LoadSettings(dtype="float32"), detect()), 4, num_lanes=2
    )
    check_sequences(generate(engine, ragged_prompts()), plain_forward(model))
    assert not faults
