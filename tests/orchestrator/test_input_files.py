"""Every kind of input gives the same rows, or a message that names the place and the cause."""

import asyncio
import datetime
import gzip
import json
import threading
from io import StringIO

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet
from tqdm import tqdm

from loomwork import JobError, load_job
from loomwork.orchestrator.inputs import json_text, open_input

ROWS = [
    {"prompt": 'Say "hi", twice;\nthen é\u2028stop', "id": "007"},
    {"prompt": "b", "id": ""},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CELL = '"Say ""hi"", twice;\nthen é\u2028stop"'
CSV = f"prompt,id\n{CELL},007\nb,\n"
SEMICOLONS = f"prompt;id\n{CELL};007\nb;\n"


async def rows_of(source, limit=None, **settings):
    job = load_job({"input": settings, "search": {"strategy": "best_of_n"}})
    async with open_input(source, job, limit) as input:
        return [row async for row in input.read()]


@pytest.fixture
def read(tmp_path):
    def read(name, content, **settings):
        content = content.encode() if isinstance(content, str) else content
        (tmp_path / name).write_bytes(content)
        return rows_of(tmp_path / name, **settings)

    return read


@pytest.mark.parametrize(
    "save",
    [
        str,
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\n \n" + text + "\n \n",
        lambda text: text.rstrip("\n"),
        lambda text: text.replace("prompt", "Prompt "),
    ],
    ids=["clean", "bom", "crlf", "blank lines", "no last newline", "header case"],
)
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", JSONL),
        ("a", JSONL),
        ("a.json", json.dumps(ROWS)),
        ("a.json", json.dumps(ROWS, indent=2, ensure_ascii=False)),
        ("a.jsonl", "\n".join(json.dumps(row, indent=2) for row in ROWS)),
        ("a.jsonl", json.dumps(ROWS[0]).replace(', "id', ',\n"id') + "\n" + json.dumps(ROWS[1])),
        ("a.jsonl", JSONL.replace("}\n", "}\n\ufeff", 1)),
        ("a.csv", CSV),
        ("a.csv", f"prompt,id\n{CELL},007\n\ufeffprompt,id\nb,\n"),
        ("A.CSV", SEMICOLONS),
        ("a.csv", "sep=;\n" + SEMICOLONS),
        ("a.tsv", f"prompt\tid\n{CELL}\t007\nb\t\n"),
        ("a.csv", "Our list, from May\n\n" + CSV),
        ("a.csv", "Our list,\n,\n" + CSV + ",\n"),
        ("a.csv", f"prompt, id\n{CELL}, 007\nb, \n"),
        ("a.csv", f"prompt,id,,\n{CELL},007,,\nb,,,\n"),
        ("a.csv", f"prompt,id\n{CELL},007\nprompt,id\nb,\n"),
    ],
)
async def test_a_file_as_people_save_it_gives_the_same_rows(read, name, text, save):
    assert await read(name, save(text)) == ROWS
    assert await read(f"{name}.gz", gzip.compress(save(text).encode())) == ROWS


async def test_lines_of_text_and_a_single_column_keep_their_commas(read):
    expected = [{"prompt": "a, b; c\u2028d"}, {"prompt": "e"}]
    assert await read("a.txt", "a, b; c\u2028d\r\n\r\ne") == expected
    assert await read("a.csv", 'prompt\na, b; c\u2028d\n"e"\n') == expected
    assert await read("a.json", '["a, b; c\u2028d", "e"]') == expected
    assert await read("a.txt", "prompt\n", format="txt") == [{"prompt": "prompt"}]


async def test_a_misspelt_column_is_not_left_in_the_prompt_as_text(read):
    text = "topic,Question Text\na,b"
    for template in ("{topic}: {Question Txet}", "{Some other name}"):
        with pytest.raises(JobError, match=r"no column '.*'; the columns are 'topic', 'Question"):
            await read("a.csv", text, template=template)
    assert await read("a.csv", text, template='{topic} as {"a": 1}, to {first name}')


async def test_unusual_cells_and_keys_pass_through(read):
    text = '{"prompt": "a", "n": NaN, "big": 123456789012345678901234567890}\n{"messages": 1}'
    big = 123456789012345678901234567890
    assert await read("a.jsonl", text) == [{"prompt": "a", "n": None, "big": big}, {"messages": 1}]
    assert await read("a.csv", ",prompt\n0,a\n") == [{"column 1": "0", "prompt": "a"}]
    assert await read("a.csv", 'prompt\n"a\nprompt|b"') == [{"prompt": "a\nprompt|b"}]
    assert await read("a.csv", ",column 1,prompt\n0,1,a") == [
        {"unnamed column 1": "0", "column 1": "1", "prompt": "a"}
    ]
    assert await read("a.csv", "prompt,Prompt\na,b\n") == [{"prompt": "a", "Prompt": "b"}]
    assert await read("a.tsv", 'prompt\tn\n"a" b\t1', quotes=False) == [
        {"prompt": '"a" b', "n": "1"}
    ]
    rows = await read("a.csv", f"T\nTOPIC_NAME;n\n{'x' * 200_000};1", template="{topic name}")
    assert rows == [{"topic name": "x" * 200_000, "n": "1"}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL + '\n{"prompt": "c",}', "a.jsonl, line 4: Illegal trailing comma"),
        ("a.jsonl", '{"prompt": "\\ud83d"}', "line 1: half of a surrogate pair"),
        ("a.json", '[\n{"prompt": "a"}\n{"prompt": "b"}]', "line 3: Expecting ',' or"),
        ("a.json", '[{"prompt": "a"}]\n[]', "line 2: More text after the array"),
        ("a.json", '[{"prompt": "a"},\n{"pro', "line 2: Unterminated string"),
        ("a.jsonl", '{"Prompt": "a", "PROMPT": "b"}', "row 0: both 'Prompt' and 'PROMPT'"),
        ("a.jsonl", '{"text": "a", "id": 1}', "no column 'prompt'; the columns are 'text', 'id'"),
        ("a.jsonl", "", "a.jsonl has no rows"),
        ("a.dat", CSV, "line 1: .* --set input.format=csv"),
        ("a.csv", "prompt\ncafé".encode("cp1252") + b"\n", r"not UTF-8 text at .*caf\\xe9"),
        ("a.csv", CSV.encode("utf-16"), "not UTF-8"),
        ("a.csv", CSV + "c, d,1\n", "a.csv, line 5: the header has 2 cells and this row has 3"),
        ("a.csv", CSV + "c\nd,1\n", "line 5: the header has 2 cells and this row has 1"),
        ("a.csv", CSV + '"c,1\nd,2\n', "line 5: a quote is out of place"),
        ("a.csv", "Title\ntext;id\na;1\nb;2", "line 2: .*no column 'prompt'.* are 'text', 'id'"),
        ("a.csv", "kind,text\nprompt,a\nanswer,b", "line 2: this looks like the header, but"),
        (
            "a.csv",
            "kind,text\n\nprompt,a\n",
            "line 3: this looks like the header, but so does line 1",
        ),
        ("a.csv", "Prompt,\nnote,\nid,prompt\n1,a", "line 3: .* but so does line 1"),
        ("a.csv", CSV + "id,prompt\n1,c", "line 5: the header comes again, in another order"),
        ("a.json", '{"prompt": {"0": "a", "1": "b"}}', "laid out by column"),
        ("a.txt", "id;prompt\n1;a", "line 1: this looks like JSON or a header"),
        ("a.txt", '[\n "a"\n]', "line 1: this looks like JSON or a header"),
        ("a.txt", "a\nb".encode("utf-16-le"), "null character"),
        ("a.csv", "prompt,id,id\na,1,2", "line 1: 2 columns are called 'id'"),
        ("a.csv", "prompt,id\n", "has no rows"),
        ("a.txt", "id\tprompt\n1\ta", "line 1: this looks like JSON or a header"),
        ("a.txt", JSONL, "line 1: this looks like JSON or a header"),
        ("a.xlsx", "", 'save it as "CSV UTF-8"'),
        ("a.csv.gz", gzip.compress(CSV.encode())[:-9], "cannot read .*a.csv.gz"),
        ("a.parquet", CSV, "cannot read .*a.parquet as Parquet"),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_a_bad_or_ambiguous_file_is_named_with_its_cause(read, name, content, message):
    with pytest.raises(JobError, match=message):
        await read(name, content)


_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text(max_size=60),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@given(st.lists(_VALUES, max_size=8), st.sampled_from([None, 1]), st.integers(1, 50))
def test_an_array_is_read_alike_wherever_its_chunks_end(values, indent, chunk_chars):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_text, "_CHUNK_CHARS", chunk_chars)
        assert list(json_text.read_json(StringIO(json.dumps(values, indent=indent)))) == values


async def test_parquet_and_datasets(tmp_path):
    import datasets

    table = pyarrow.Table.from_pylist([row | {"day": datetime.date(2020, 1, 2)} for row in ROWS])
    expected = [row | {"day": "2020-01-02"} for row in ROWS]
    (tmp_path / "hub").mkdir()
    parquet.write_table(table, tmp_path / "hub/test.parquet")
    assert await rows_of(tmp_path / "hub/test.parquet") == expected
    assert await rows_of(f"hf:{tmp_path / 'hub'}") == expected
    dataset = datasets.Dataset(table)
    assert await rows_of(dataset) == expected
    datasets.DatasetDict(a=dataset.select([1]), b=dataset).save_to_disk(tmp_path / "saved")
    assert await rows_of(tmp_path / "saved", split="b") == expected
    with pytest.raises(JobError, match=r"set input\.split to one of a, b"):
        await rows_of(tmp_path / "saved")
    with pytest.raises(JobError, match="rows is a table"):
        await rows_of(dataset.to_pandas())
    assert await rows_of(dataset.to_pandas().to_dict("records")) == expected


async def test_any_iterable_is_read_no_further_than_its_limit():
    import numpy

    def reusing():
        row = {}
        for row["prompt"] in "ab":
            yield row | {"n": numpy.int64(1)}
        raise AssertionError

    async def later():
        for row in reusing():
            yield row

    expected = [{"prompt": "a", "n": 1}, {"prompt": "b", "n": 1}]
    assert await rows_of(reusing(), limit=2) == await rows_of(later(), limit=2) == expected
    with pytest.raises(AssertionError):
        await rows_of(reusing())
    with pytest.raises(JobError, match="row 0 cannot be written as JSON"):
        await rows_of([{"prompt": object()}])
    with pytest.raises(JobError, match="rows is a mapping"):
        await rows_of({"prompt": "a"})
    with pytest.raises(JobError, match="no column 'prompt'; the columns are 'text'"):
        await rows_of(iter(lambda: {"text": "a"}, None))


async def test_what_has_a_length_is_read_twice_only_if_it_can_be():
    class Indexed:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return dict(enumerate(ROWS))[index]

    assert await rows_of(tqdm(iter(ROWS), total=2, disable=True)) == ROWS
    assert await rows_of(Indexed()) == ROWS


async def test_an_iterator_that_waits_does_not_hold_up_the_loop():
    released = threading.Event()

    def waiting():
        assert released.wait(60)
        yield "a"

    asyncio.get_running_loop().call_later(0.05, released.set)
    assert await rows_of(waiting()) == [{"prompt": "a"}]
