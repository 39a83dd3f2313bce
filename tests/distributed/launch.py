"""Starts real ranks on this host."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.cli.conftest import Outcome

ROOT = Path(__file__).parents[2]
MPIEXEC = Path(sys.executable).with_name("mpiexec")
HUNG_SECONDS = 240

needs_mpi = pytest.mark.skipif(sys.platform == "win32", reason="the test extra has no MPI there")


@contextmanager
def started(size, *arguments):
    """`python arguments` on `size` ranks, none of which outlives the block."""
    command = [MPIEXEC, "-n", size, sys.executable, "-W", "error", *arguments]
    # Ranks choose their own threads, and need not each compile the package's source again.
    unwanted = "DFDX_NUM_THREADS", "OMP_NUM_THREADS", "PYTHONDONTWRITEBYTECODE"
    environment = {key: value for key, value in os.environ.items() if key not in unwanted}
    with subprocess.Popen(
        [str(word) for word in command],
        cwd=ROOT,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as job:
        try:
            yield job
        finally:
            job.kill()  # Its helper process then ends the ranks.


def finished(job):
    out, err = job.communicate(timeout=HUNG_SECONDS)
    return Outcome(job.returncode, out, err)


def mpiexec(size, *arguments):
    with started(size, *arguments) as job:
        return finished(job)
