import json
from io import BytesIO

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from loomwork.orchestrator.exports import parquet as writing

_KEYS = st.sampled_from("ab")
_VALUES = st.recursive(
    st.sampled_from([None, True, 1, 2**70, 0.5, "", "007", "2020-01-02"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_KEYS, inner),
    max_leaves=4,
)


def present(value):
    """A key that another row has is null in this one."""
    if isinstance(value, dict):
        return {key: present(each) for key, each in value.items() if each is not None}
    return list(map(present, value)) if isinstance(value, list) else value


@settings(max_examples=400)
@given(st.lists(st.dictionaries(_KEYS, _VALUES, min_size=1), min_size=1, max_size=4), st.booleans())
@example([{"a": [None, None]}, {"a": []}], False)
@example([{"a": 0.5}, {"a": 2**70}], True)
def test_every_value_comes_back_or_its_json(examples, is_split):
    lines, file = BytesIO("".join(json.dumps(each) + "\n" for each in examples).encode()), BytesIO()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writing, "_GROUP_BYTES", 1 if is_split else 2**20)
        mixed = writing.write_parquet(lines, file)
    for found, expected in zip(parquet.read_table(file).to_pylist(), examples, strict=True):
        for name in mixed:
            if not isinstance(expected.get(name), str | None):
                found[name] = json.loads(found[name])
        assert present(found) == present(expected)


def test_an_object_whose_keys_are_data_does_not_become_as_many_columns():
    lines = "".join(json.dumps({"a": [{str(i): 1}], "b": {"c": i}}) + "\n" for i in range(2000))
    assert writing.write_parquet(BytesIO(lines.encode()), BytesIO()) == ["a"]
