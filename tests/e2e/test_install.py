"""A wheel and a git URL each give a command that works away from the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.helpers import MODEL, ROOT, read_lines, write_rows


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The working tree, committed to a repository of its own."""
    folder = tmp_path_factory.mktemp("clone")
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
        subprocess.run([*git, *arguments], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_it_runs_beside_a_users_own_clients_module(clone, tmp_path, source):
    requirement = f"git+file://{clone}"
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "-o", tmp_path, clone], check=True)
        [requirement] = tmp_path.glob("*.whl")
    environment = tmp_path / "env"
    venv.create(environment)
    python = environment / "bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python]
    subprocess.run([*pip, "install", "--quiet", "--no-deps", requirement], check=True)
    # Borrow the dependencies. A plain path entry does not bring the editable install with it.
    site = Path(sysconfig.get_path("purelib", vars={"base": environment}))
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    home = tmp_path / "home"
    home.mkdir()
    for name in ("clients", "servers", "orchestrator"):
        (home / f"{name}.py").write_text("raise SystemExit('the wrong module was imported')")
    write_rows(home / "in.jsonl", ["Tell a story."])
    arguments = ["run", "in.jsonl", "--out", "out", "--model", MODEL, "--question", "Is it fun?"]
    arguments += ["--set", "generator.max_tokens=8"]
    subprocess.run([environment / "bin/loomwork", *arguments], cwd=home, check=True)
    assert read_lines(home / "out/results.jsonl")[0]["results"][0]["text"]

    code = "import loomwork, loomwork.clients.http as http; loomwork.run; print(http.__file__)"
    found = subprocess.check_output([python, "-c", code], cwd=home, text=True)
    assert found.startswith(str(site))
