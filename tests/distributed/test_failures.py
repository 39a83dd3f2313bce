"""A rank that fails ends the job. A job that hangs fails its test by running out of time."""

import pytest

from tests.distributed.launch import mpiexec, needs_mpi

pytestmark = needs_mpi

PROGRAM = """
import os, signal, sys, threading
from dfdx_py import distributed
if distributed.rank() == 1:
    {}
{}
print("went on")
"""
WAITS = "distributed.gather(0)"


@pytest.mark.parametrize(
    ("fault", "meanwhile", "words"),
    [
        (
            "raise ValueError('a bad sample')",
            "threading.Event().wait()",
            "ValueError: a bad sample",
        ),
        ("sys.exit('no data here')", WAITS, "no data here"),
        ("sys.exit(0)", WAITS, "gather: rank 1 has ended while the others still need it"),
        ("os.kill(os.getpid(), signal.SIGKILL)", WAITS, "signal 9"),
    ],
    ids=["raises", "exits with an error", "exits as if done", "is killed"],
)
def test_the_job_ends_with_the_error_of_a_rank(fault, meanwhile, words):
    outcome = mpiexec(2, "-c", PROGRAM.format(fault, meanwhile))
    assert outcome.status != 0
    assert words in outcome.out + outcome.err
    assert "went on" not in outcome.out


def test_a_rank_that_drops_out_of_a_transfer_ends_the_job_even_if_it_catches_the_error():
    program = """
from contextlib import suppress
from unittest.mock import Mock
from dfdx_py import device, distributed, nn
model = nn.Linear(2, 2, device=device("numpy"))
if distributed.rank() == 1:
    type(model.device).from_numpy = Mock(side_effect=MemoryError)
with suppress(MemoryError):
    distributed.broadcast(model)
distributed.gather(0)
"""
    outcome = mpiexec(2, "-c", program)
    assert outcome.status != 0
    assert "gather: an earlier error has parted the ranks" in outcome.err


@pytest.mark.parametrize(
    ("fault", "seconds", "words"),
    [
        ("import a_missing_module", 600, "1 of the 2 ranks on this host ended before importing"),
        ("threading.Event().wait()", 1, "after 1 seconds"),  # As for a rank on another host.
    ],
    ids=["fails", "never comes"],
)
def test_the_job_ends_if_a_rank_does_not_join(monkeypatch, fault, seconds, words):
    monkeypatch.setenv("DFDX_JOIN_SECONDS", str(seconds))
    program = f"""
import os, threading
if os.environ["PMI_RANK"] == "1":
    {fault}
from dfdx_py import distributed
"""
    outcome = mpiexec(2, "-c", program)
    assert outcome.status != 0
    assert words in outcome.err
