"""What an installed package holds."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import weft

PACKAGE = Path(weft.__file__).parent
ROOT = Path(__file__).parents[2]
SMOKE = Path(__file__).with_name("smoke.py")
repaired = pytest.mark.skipif(
    not PACKAGE.with_name("weft.libs").exists(),
    reason="the package is not from a wheel that auditwheel has repaired",
)


def output(*command, **options):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, **options).stdout


def test_the_tool_starts_python_ranks():
    text = output(sys.executable, "-m", "weft", "run", "-n", "3", sys.executable, SMOKE)
    assert text.count("of 3 is well") == 3


@repaired
def test_a_wheel_needs_only_itself_and_the_c_library():
    assert importlib.metadata.version("weft") == weft.__version__
    assert {"py.typed", "_core.pyi"} <= {path.name for path in PACKAGE.iterdir()}
    for binary in weft._core.__file__, PACKAGE / "bin/weft":
        for line in output("ldd", binary).splitlines():
            if "=>" in line and str(PACKAGE.parent) not in line:
                assert line.split(".")[0].strip() in {"libc", "libm", "libdl", "libpthread"}


@repaired
def test_a_wheel_bundles_only_what_is_linked_and_has_its_licences():
    bundled = {path.name.split("-")[0] for path in PACKAGE.with_name("weft.libs").iterdir()}
    assert bundled == {"libinih", "libjansson", "libsodium"}
    package = importlib.metadata.distribution("weft")
    assert package.metadata["License-Expression"] == "MIT"
    assert package.read_text("licenses/LICENSE") == (ROOT / "LICENSE").read_text()
    if not shutil.which("dpkg"):
        pytest.skip("the libraries' licence texts come from Debian's packages")
    for name in bundled:
        assert "Copyright" in package.read_text(f"licenses/{name}.txt")


@pytest.mark.timeout(600)
@pytest.mark.skipif(sys.prefix == sys.base_prefix, reason="it builds all anew, so only in a venv")
def test_a_git_url_installs_and_works_with_the_checkout_gone(tmp_path):
    pytest.importorskip("scikit_build_core", reason="this Python lacks the build backend")
    if not (ROOT / ".git").exists():
        pytest.skip("the source is no git checkout")
    clone, site = tmp_path / "a clone", tmp_path / "a site"
    # A repository of its own, since ours may be shallow: pip makes a partial clone, and for one of
    # a shallow repository git 2.39 starts fetch upon fetch without end.
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-C", clone]
    for name in output("git", "ls-files", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, clone / name)
    for words in ["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]:
        output(*git, *words)
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-build-isolation"]
    output(*pip, "--no-cache-dir", "--target", site, f"git+{clone.as_uri()}")
    shutil.rmtree(clone)
    there = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert str(site / "weft/lib") in output("ldd", site / "weft/_core.abi3.so")
    text = output(site / "bin/weft", "run", "-n", "2", sys.executable, SMOKE, **there)
    assert text.count("of 2 is well") == 2


def test_a_restarted_rank_rejoins():
    run = [sys.executable, "-m", "weft", "run", "--restart", "1", "-n", "3"]
    text = output(*run, sys.executable, SMOKE.with_name("rejoining.py"))
    assert text.count("['1', '0', '0']") == 3
