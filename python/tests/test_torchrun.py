"""Programs that name the backend and never import the package, which must be installed."""

import importlib.metadata
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch", reason="this Python has no PyTorch")
pytestmark = [
    pytest.mark.timeout(400),
    pytest.mark.skipif(
        not importlib.metadata.entry_points(group="torch.backends", name="weft"),
        reason="the package is not installed, so PyTorch cannot find the backend",
    ),
]
HERE = Path(__file__).parent


@pytest.fixture
def torchrun(port, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def run(*words):
        command = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
        # torchrun ends its ranks on SIGTERM, which subprocess's own timeout does not send.
        command = ["timeout", "120", *command, f"--master-port={port}", *words]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout

    return run


def test_torchrun_restarts_after_a_death(torchrun):
    output = torchrun("--nproc-per-node=3", "--max-restarts=1", HERE / "restarting.py")
    assert output.splitlines() == ["attempt 1 counted 3"] * 3


def test_the_example_matches_gloo_and_repeats_its_bits(torchrun):
    pytest.importorskip("sklearn", reason="the example's data comes with scikit-learn")

    def losses(backend):
        example = HERE.parents[1] / "examples/digits.py"
        output = torchrun("--nproc-per-node=3", example, "--backend", backend, "--epochs=4")
        assert float(re.search(r"accuracy: (\S+)", output)[1]) > 0.8
        return [float(loss) for loss in re.findall(r"loss (\S+)", output)]

    ours = losses("weft")
    assert len(ours) == 4
    assert losses("weft") == ours
    assert losses("gloo") == pytest.approx(ours, rel=1e-4)
