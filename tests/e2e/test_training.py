"""From a spreadsheet, through a real model, to TRL's real trainers."""

import math
import subprocess

import pytest

import loomwork
from tests.support.helpers import LOOMWORK, MODEL

SHEET = """\ufeffQuestions for May;;\r
ID;Prompt;System\r
007;Name one colour.;Answer in a few words.\r
008;"Is ice cold?\r\nSay yes or no.";Answer in a few words.\r
009;What is the capital of France?;\r
"""


@pytest.fixture(scope="module")
def folder(local_url, tmp_path_factory):
    place = tmp_path_factory.mktemp("training")
    (place / "in.csv").write_text(SHEET, newline="")
    arguments = ["run", place / "in.csv", "--out", place / "run", "--server", local_url]
    arguments += ["--question", "Is it right?", "--strategy", "beam", "--repeat", "2"]
    arguments += ["--set=generator.max_tokens=16", "--set=generator.step_tokens=8"]
    subprocess.run([LOOMWORK, *arguments, "--set=search.n_expand=2"], check=True)
    return place / "run"


def loaded(folder, file, format, **options):
    from datasets import load_dataset

    options |= {} if format == "trees" else {"keep": ["cut-off"]}
    report = loomwork.export(folder, format, file, **options)
    kind = "parquet" if file.suffix == ".parquet" else "json"
    dataset = load_dataset(
        kind, data_files=str(file), split="train", cache_dir=file.parent / "cache"
    )
    assert len(dataset) == report.examples
    return dataset


@pytest.mark.parametrize("format", ["rows", "sft", "dpo", "kto", "prm", "trees"])
def test_both_kinds_of_file_load_alike(folder, tmp_path, format):
    lines, table = (loaded(folder, tmp_path / name, format) for name in ("a.jsonl", "a.parquet"))
    assert lines.column_names == table.column_names
    assert list(lines["prompt"]) == list(table["prompt"])
    if format == "rows":
        assert list(lines["ID"]) == list(table["ID"]) == ["007", "007", "008", "008", "009", "009"]


@pytest.mark.parametrize("style", ["plain", "conversational"])
@pytest.mark.parametrize("format", ["sft", "dpo", "kto"])
def test_a_trainer_takes_a_step(folder, tmp_path, format, style):
    import trl
    from transformers import AutoTokenizer

    from tests.support.tiny_models import save_tiny

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    before = save_tiny(tmp_path / "model", "llama", tokenizer, vocab_size=len(tokenizer))
    config = getattr(trl, f"{format.upper()}Config")(
        tmp_path,
        max_steps=1,
        learning_rate=0.01,
        per_device_train_batch_size=2,
        use_cpu=True,
        bf16=False,
        report_to="none",
        save_strategy="no",
    )
    dataset = loaded(folder, tmp_path / "a.parquet", format, style=style)
    trainer = getattr(trl, f"{format.upper()}Trainer")(
        str(tmp_path / "model"), args=config, train_dataset=dataset, processing_class=tokenizer
    )
    assert 0 < trainer.train().training_loss < math.inf
    assert not trainer.model.lm_head.weight.equal(before.lm_head.weight)
