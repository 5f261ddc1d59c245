"""Ways to start a program that is linked to Debian's Open MPI, for bench/hpcc and bench/apps."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

PATIENCE = 100  # seconds, for one run
PLACES = ("shm", "tcp", "crowded")
NAME = Path(sys.argv[0]).name


def require(*programs: str) -> None:
    for program in ("mpirun.openmpi", "ip", *programs):
        if not shutil.which(program):
            sys.exit(f"{NAME}: there is no {program}; run `make` and `scripts/packages slow apps`")


def enter_private_network() -> None:
    if "BENCH_INSIDE" not in os.environ:
        os.environ["BENCH_INSIDE"] = "1"
        as_root = ["--map-root-user"] if os.geteuid() else []
        script = 'mount -t sysfs sysfs /sys && ip link set lo up && exec "$@"'
        shell = ["sh", "-c", script, "-", sys.executable, *sys.argv]
        os.execvp("unshare", ["unshare", *as_root, "--net", "--mount", *shell])


def launchers(weft: str, place: str) -> dict[str, list[str]]:
    """Return the start of the command for each stack. Weft's is the last."""
    ranks = "-n 2 --bind-to core"
    if place == "crowded":
        ranks = "-n 8 --oversubscribe --bind-to none --mca mpi_yield_when_idle 1"
    mpirun = f"mpirun.openmpi --allow-run-as-root {ranks}"
    btl, tls, transport = ("vader", "sm", "shm")
    if place == "tcp":
        btl, tls, transport = ("tcp --mca btl_tcp_if_include lo", "tcp", "tcp")
    ucx = "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any"
    return {
        "Open MPI": f"{mpirun} --mca pml ob1 --mca btl self,{btl}".split(),
        "UCX": f"env UCX_TLS={tls},self {mpirun} {ucx}".split(),
        "Weft": ["env", f"WEFT_TRANSPORTS={transport}", weft, "exec", *mpirun.split()],
    }


def run(command: list[str], folder: Path) -> str:
    """Return the standard output, or end the benchmark if the command fails."""
    done = subprocess.run(
        ["timeout", "--foreground", str(PATIENCE), *command],
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode or "used Weft" in done.stderr:
        sys.exit(f"{done.stdout}{done.stderr}{NAME}: this failed: {' '.join(command)}")
    return done.stdout
