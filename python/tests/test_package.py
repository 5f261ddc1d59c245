"""What an installed package holds."""

import importlib.metadata
import subprocess
import sys
from pathlib import Path

import pytest

import weft

PACKAGE = Path(weft.__file__).parent


def output(*command, **options):
    return subprocess.run(
        command, stdout=subprocess.PIPE, text=True, timeout=50, check=True, **options
    ).stdout


def test_the_tool_starts_python_ranks():
    smoke = Path(__file__).with_name("smoke.py")
    text = output(sys.executable, "-m", "weft", "run", "-n", "3", sys.executable, smoke)
    assert text.count("of 3 is well") == 3


def test_a_wheel_needs_only_itself_and_the_c_library():
    if not PACKAGE.with_name("weft.libs").exists():
        pytest.skip("the package is not from a wheel that auditwheel has repaired")
    assert importlib.metadata.version("weft") == weft.__version__
    assert {"py.typed", "_core.pyi"} <= {path.name for path in PACKAGE.iterdir()}
    for binary in weft._core.__file__, PACKAGE / "bin/weft":
        for line in output("ldd", binary).splitlines():
            if "=>" in line and str(PACKAGE.parent) not in line:
                assert line.split(".")[0].strip() in {"libc", "libm", "libdl", "libpthread"}
