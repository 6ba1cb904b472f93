"""JSON schemas and extra fields, from the job to the server and back."""

import json

import pydantic
import pytest

import loomwork
from loomwork.clients.errors import JobError
from tests.support.helpers import read_lines, run
from tests.support.toy_server import EOS, ToyServer, encode, error, saying
from tests.support.toy_service import OPTIONAL, ToyService

AGE = {
    "type": "object",
    "properties": {
        "name": {"enum": ["Ann", "Bo"]},
        "age": {"type": "integer", "minimum": 0, "maximum": 99},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
GOOD, BAD = '{"name": "Bo", "age": 3}', '{"name": "Bo", "age": -3}'


class Lax(ToyServer):
    """It follows the trial schema, and then writes what it likes."""

    def _generate(self, prompt, sample, body):
        if "qzx" not in str(body.get("structured_outputs")):
            return super()._generate(prompt, sample, body)
        write, self.write = self.write, lambda *_: iter([*encode('{"qzx":true}'), EOS])
        try:
            return super()._generate(prompt, sample, body)
        finally:
            self.write = write


@pytest.fixture
async def lax():
    async with Lax().running() as server:
        yield server


def job_for(url, schema=AGE, budget=1, **generator):
    return {
        "generator": {"servers": [url], "max_tokens": 60, "json_schema": schema} | generator,
        "search": {"strategy": "best_of_n", "budget": budget, "results": budget},
    }


async def test_a_real_server_follows_each_rows_schema(server_url):
    colour = {"type": "array", "items": {"enum": ["red", "né"]}, "minItems": 2, "maxItems": 2}
    schemas = [AGE, json.dumps(colour), {"type": "string", "pattern": "(?<=a)b(?"}]
    rows = [{"prompt": "Answer in compact JSON.", "form": schema} for schema in schemas]
    person, colours, broken = await run(job_for(server_url, "{form}", 2, temperature=0.3), rows)
    assert list(json.loads(person["results"][0]["text"])) == ["name", "age"]
    assert {*json.loads(colours["results"][0]["text"])} <= {"red", "né"}
    assert person["status"] == colours["status"] == "ok"
    assert "the column 'form' is not a valid JSON schema" in broken["error"]


async def test_a_real_server_gets_extra_fields(server_url):
    job = job_for(server_url, None, max_tokens=3, extra_body={"allowed_token_ids": [81]})
    [record] = await run(job, ["Hello"])
    assert record["results"][0]["text"] == "aaa"


async def test_a_server_that_ignores_the_schema_is_refused_at_the_start(toy):
    with pytest.raises(JobError, match=r"ignores generator\.json_schema"):
        await run(job_for(toy.url), ["P"])


async def test_so_is_a_schema_that_the_server_cannot_follow(lax):
    async def fault(request, body):
        return error(400, "no enums") if "enum" in str(body) else None

    lax.fault = fault
    with pytest.raises(JobError, match=r"cannot follow generator\.json_schema.*no enums"):
        await run(job_for(lax.url), ["P"])
    lax.write = saying("3")
    rows = [{"prompt": "P", "s": schema} for schema in (AGE, {"type": "integer"})]
    refused, taken = await run(job_for(lax.url, "{s}"), rows)
    assert ("no enums" in refused["error"], taken["status"]) == (True, "ok")


async def test_every_reply_is_validated(lax, tmp_path):
    lax.write = saying(BAD, GOOD + " ok", GOOD, GOOD[:-1] + " " * 99)
    [record] = await run(job_for(lax.url, budget=4), ["P"], tmp_path)
    assert [result["text"] for result in record["results"]] == [GOOD]
    assert lax.requests[-1]["structured_outputs"] == {"json": AGE}
    [record] = await run(job_for(lax.url), ["P"])
    assert record["status"] == "rejected"
    assert record["results"][0]["rejected_by"] == "json_schema: -3 is less than the minimum of 0"


async def test_the_grammar_starts_after_a_thought(lax):
    lax.write = saying("<think>Hm</think>" + GOOD)
    [record] = await run(job_for(lax.url) | {"input": {"response_start": "<think>"}}, ["P"])
    assert (record["status"], record["results"][0]["answer"]) == ("ok", GOOD)
    thought, answer = lax.requests[-2:]
    assert ("structured_outputs" in thought, thought["stop"]) == (False, ["</think>"])
    assert (answer["structured_outputs"], answer["max_tokens"]) == ({"json": AGE}, 50)


async def test_a_schema_may_be_a_file_a_model_or_a_padded_cell(lax, tmp_path):
    class Person(pydantic.BaseModel):
        headers: int

    (tmp_path / "age.json").write_text("\ufeff" + json.dumps(AGE))
    (tmp_path / "job.toml").write_text(
        '[generator]\njson_schema = "age.json"\n[search]\nstrategy = "best_of_n"'
    )
    assert loomwork.load_job(tmp_path / "job.toml").generator.json_schema == AGE
    lax.write = saying('{"headers": 1}')
    await run(job_for(lax.url, Person, extra_body={"user": "private"}), ["P"], tmp_path / "run")
    loomwork.export(tmp_path / "run", "sft", tmp_path / "sft.jsonl")
    assert read_lines(tmp_path / "sft.jsonl")[0]["completion"][0]["content"] == '{"headers": 1}'
    card = (tmp_path / "sft.jsonl.card.md").read_text()
    assert ('"headers": {' in card, "private" in card) == (True, False)
    await run(job_for(lax.url, "{s}"), [{"prompt": "P", "s": AGE | {"items": None}}])
    assert lax.requests[-1]["structured_outputs"] == {"json": AGE}


async def test_a_reference_is_never_fetched(lax):
    async with ToyService().running() as other:
        asked = []
        other.gate = asked.append
        rows = [{"prompt": "P", "s": {"$ref": f"{other.url}/models"}}]
        [record] = await run(job_for(lax.url, "{s}"), rows)
    assert ("not a valid JSON schema" in record["error"], asked) == (True, [])


async def test_a_chat_api_gets_a_response_format_and_the_extra_fields():
    class Service(ToyService):
        def _choice(self, body):
            text = GOOD if "age" in str(body.get("response_format")) else '{"qzx": true}'
            return {"message": {"content": text}, "finish_reason": "stop"}

    async with Service(["chat"], OPTIONAL | {"response_format", "tier"}).running() as service:
        [record] = await run(job_for(service.url, extra_body={"tier": {"a": 1}}), ["P"])
    body = service.requests[-1]
    assert (body["response_format"]["json_schema"]["schema"], body["tier"]) == (AGE, {"a": 1})
    assert record["status"] == "ok"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"search.strategy": "weave"}, "starts a grammar afresh"),
        ({"search.strategy": "enumerate"}, "starts a grammar afresh"),
        ({"generator.stop": ["}"]}, "leave out stop"),
        ({"generator.min_tokens": 3}, "leave out min_tokens"),
        ({"input.response_start": "{"}, "only open a thought"),
        ({"generator.json_schema": {"type": "thing"}}, "not a valid JSON schema"),
        ({"generator.json_schema": "schema"}, 'a column is written "{schema}"'),
        ({"generator.json_schema": '{"type": }'}, "is not JSON"),
        ({"generator.extra_body.n": 2}, "Loomwork sets n itself"),
        ({"generator.extra_body.chat_template_kwargs.a": 1}, "goes in input.chat_template_kwargs"),
        (
            {
                "generator.json_schema": None,
                "generator.extra_body.structured_outputs.regex": "a+",
                "search.strategy": "beam",
            },
            "starts a grammar afresh",
        ),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(overrides, message):
    with pytest.raises(JobError, match=message):
        loomwork.load_job(job_for("http://127.0.0.1:1"), overrides.items())
