"""Keys, headers, certificates, proxies and rate limits."""

import asyncio
import ssl
import time
from contextlib import asynccontextmanager
from email.utils import formatdate

import pytest
import trustme
from aiohttp import web

import loomwork
from loomwork.clients.errors import Overloaded
from loomwork.clients.http import Transport, open_session
from loomwork.clients.proxies import proxy_for
from loomwork.clients.statuses import retry_after_seconds
from tests.support.helpers import run
from tests.support.toy_server import ToyServer, error
from tests.support.toy_service import ToyService


@pytest.fixture(autouse=True)
def _no_proxies(monkeypatch):
    for name in ("http_proxy", "https_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@pytest.fixture
async def service():
    async with ToyService().running() as service:
        yield service


@pytest.fixture
async def secure(tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1", "api.invalid").configure_cert(tls)
    async with ToyService().running(tls) as service:
        service.ca_file = str(tmp_path / "ca.pem")
        authority.cert_pem.write_to_path(service.ca_file)
        yield service


@asynccontextmanager
async def proxy_to(port):
    """Yields its address and the head of each connection. Whatever is asked for goes to `port`."""
    heads = []

    async def pipe(reader, writer):
        while data := await reader.read(65536):
            writer.write(data)
        writer.close()

    async def serve(reader, writer):
        heads.append(head := await reader.readuntil(b"\r\n\r\n"))
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        if head.startswith(b"CONNECT"):
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        else:
            far_writer.write(head)
        pipes = pipe(reader, far_writer), pipe(far_reader, writer)
        await asyncio.gather(*pipes, return_exceptions=True)

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}", heads


async def status(job, out=None):
    [record] = await run(job, ["Go:"], out)
    return record["status"]


async def test_a_key_file_is_read_again_on_a_401(service, tmp_path):
    key_file, seen = tmp_path / "key", []
    key_file.write_text("old-key\n")

    def gate(request):
        seen.append(request.headers["Authorization"])
        if len(seen) == 3:
            key_file.write_text("new-key\n")
        return error(401, "expired") if len(seen) >= 3 and "new" not in seen[-1] else None

    service.gate = gate
    assert await status(service.job(api_key_file=str(key_file))) == "ok"
    assert (seen.count("Bearer old-key"), seen[-1]) == (3, "Bearer new-key")


async def test_no_secret_reaches_an_error_or_the_run_folder(service, tmp_path, monkeypatch):
    (tmp_path / "key").write_text("s3cret-key")
    monkeypatch.setenv("TEAM", "s3cret-team")
    job = service.job(api_key_file=str(tmp_path / "key"), headers={"X-Team": "Basic ${TEAM}"})
    assert await status(job, tmp_path / "run") == "ok"
    service.gate = lambda r: error(401, f"{r.headers['Authorization']}, {r.headers['X-Team']}")
    with pytest.raises(loomwork.JobError, match="Bearer <key>, Basic <key>"):
        await run(job, ["Go:", "Go:"], tmp_path / "run")
    stored = b"".join(path.read_bytes() for path in (tmp_path / "run").iterdir())
    assert b"${TEAM}" in stored
    assert b"s3cret" not in stored


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"headers": {"X-Key": "s3cret"}}, "take it from the environment"),
        ({"headers": {"X-Key: s3cret": "${HOME}"}}, "header's name"),
        ({"headers": {"X-Key": "${LOOMWORK_UNSET}"}}, "LOOMWORK_UNSET, which is not set"),
        ({"api_key_file": "s3cret"}, "cannot read api_key_file"),
        ({"api_key_file": __file__}, "the key alone"),
        ({"api_key_file": "key", "api_key_env": "KEY"}, "not both"),
        ({"ca_file": "missing.pem"}, "cannot read ca_file"),
        ({"ca_file": __file__}, "no certificates"),
    ],
)
async def test_a_mistake_is_named_without_the_secret(service, settings, message):
    with pytest.raises(loomwork.JobError, match=message) as raised:
        await status(service.job(**settings))
    assert "s3cret" not in str(raised.value)


async def test_a_private_certificate_needs_its_ca_file(secure):
    with pytest.raises(loomwork.JobError, match=r"not trusted.*ca_file"):
        await status(secure.job())
    assert await status(secure.job(ca_file=secure.ca_file)) == "ok"


async def test_https_is_tunnelled_and_the_proxy_never_sees_the_key(secure, monkeypatch):
    monkeypatch.setenv("LOOMWORK_API_KEY", "s3cret")
    async with proxy_to(secure.port) as (address, heads):
        monkeypatch.setenv("HTTPS_PROXY", f"http://me:pw@{address}")
        job = secure.job(servers=["https://api.invalid/v1"], ca_file=secure.ca_file)
        assert await status(job) == "ok"
    assert heads[0].startswith(b"CONNECT api.invalid:443")
    assert b"Basic bWU6cHc=" in heads[0]
    assert b"s3cret" not in b"".join(heads)


async def test_http_goes_through_the_proxy_except_to_this_machine(service, monkeypatch):
    async with proxy_to(service.port) as (address, heads):
        monkeypatch.setenv("http_proxy", address)
        assert (await status(service.job()), heads) == ("ok", [])
        assert await status(service.job(servers=["http://api.invalid"])) == "ok"
    assert heads[0].startswith(b"GET http://api.invalid/v1/models")


def test_no_proxy_takes_domains_and_ranges(monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "http://proxy.invalid")
    monkeypatch.setenv("NO_PROXY", ".inside.invalid, 192.0.2.0/25")
    hosts = ["a.inside.invalid:1", "192.0.2.7", "localhost", "[::1]", "192.0.2.200", "b.invalid"]
    assert [host for host in hosts if proxy_for(f"http://{host}")] == hosts[-2:]
    monkeypatch.setenv("HTTP_PROXY", "socks5://proxy.invalid")
    with pytest.raises(loomwork.JobError, match="HTTP_PROXY must be"):
        proxy_for("http://b.invalid")


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "7"}, 7),
        ({"Retry-After": "7", "Retry-After-Ms": "250"}, 0.25),
        ({"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0),
        *(({"Retry-After": nonsense}, 0) for nonsense in ("soon", "nan", "inf", "-1")),
    ],
)
async def test_a_busy_server_says_how_long_to_wait(service, headers, seconds):
    service.gate = lambda request: web.Response(status=429, headers=headers)
    async with open_session() as session:
        with pytest.raises(Overloaded) as raised:
            await Transport(session, service.url).fetch("/v1/models")
    assert raised.value.retry_after_seconds == seconds


def test_retry_after_may_be_a_date(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1e9)
    assert retry_after_seconds({"retry-after": formatdate(1e9 + 90, usegmt=True)}) == 90


async def test_probing_outlasts_a_rate_limit_and_finds_the_same(service, tmp_path):
    refusals = iter([True, True, True, True, True, False] * 12)
    busy = {"status": 429, "headers": {"retry-after-ms": "1"}}
    service.gate = lambda request: web.Response(**busy) if next(refusals, False) else None
    assert await status(service.job(scorer={}), tmp_path) == "ok"
    assert loomwork.read_status(tmp_path)["job"]["scorer"][0]["method"] == "top_logprobs"


@pytest.mark.parametrize(("code", "reason"), [(402, "no credit"), (429, "insufficient_quota")])
async def test_an_exhausted_quota_stops_the_run_for_a_resume(service, code, reason):
    service.gate = lambda request: error(code, reason) if request.method == "POST" else None
    with pytest.raises(loomwork.RunStopped, match=reason):
        await status(service.job())


async def test_the_default_key_does_not_go_to_another_roles_host(toy, monkeypatch):
    monkeypatch.setenv("LOOMWORK_API_KEY", "s3cret")
    async with ToyServer().running() as judge:
        scorer = {"servers": [judge.url.replace("127.0.0.1", "localhost")]}
        await run(toy.job(scorer=scorer), ["a"])
        assert {each.get("Authorization") for each in judge.headers} == {None}
        await run(toy.job(scorer=scorer | {"api_key_env": "LOOMWORK_API_KEY"}), ["a"])
    assert judge.headers[-1]["Authorization"] == toy.headers[0]["Authorization"] == "Bearer s3cret"
