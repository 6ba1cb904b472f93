import os
import shlex
import signal
import socket
import subprocess
import urllib.request

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("tests.support")

from tests.support.helpers import MODEL, serving, wait_until  # noqa: E402
from tests.support.toy_server import ToyServer  # noqa: E402

# datasets and TRL would otherwise report their use.
os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

SHARED_MODELS = {"local_url", "vllm_url", "server_url", "reference", "real"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A group runs in one process, so that its models and other fixtures are loaded once."""
    sharing = {item.path for item in items if SHARED_MODELS.intersection(item.fixturenames)}
    for item in items:
        group = "models" if item.path in sharing else f"{item.path.parent.name}-{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture
async def toy():
    async with ToyServer().running() as server:
        yield server


@pytest.fixture(scope="session")
def local_url():
    with serving(MODEL) as url:
        yield url


@pytest.fixture(scope="session")
def vllm_url(tmp_path_factory):
    setting = os.environ.get("LOOMWORK_TEST_VLLM")
    if not setting:
        pytest.skip("no real vLLM: set LOOMWORK_TEST_VLLM (see docs/development.md)")
    if setting.startswith("http"):
        yield setting
        return
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url, log = f"http://127.0.0.1:{port}", tmp_path_factory.mktemp("vllm") / "vllm.log"
    with log.open("wb") as output:
        process = subprocess.Popen(
            shlex.split(setting.format(model=MODEL, port=port)),
            stdout=output,
            stderr=output,
            env=os.environ | {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"},
            start_new_session=True,
        )

    def is_ready():
        assert process.poll() is None, log.read_text()
        try:
            urllib.request.urlopen(f"{url}/health").close()
        except OSError:
            return False
        return True

    try:
        wait_until(is_ready, 600)
        yield url
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture(params=["local", "vllm"])
def server_url(request):
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture(scope="session")
def reference():
    """Log-probabilities at every position, from a plain float32 transformers forward pass."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    @torch.inference_mode()
    def logprobs(token_ids):
        return model(torch.tensor([token_ids])).logits[0].log_softmax(-1)

    return logprobs
