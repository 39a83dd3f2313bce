"""Stops every kind of save at every step, in forked children, and prints what each one left.

A program of its own, as pytest's process has threads and should not fork.
"""

import contextlib
import errno
import itertools
import json
import os
import resource
import shutil
import signal
import sys
import traceback
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import dfdx_py as dx
from dfdx_py import io, nn, optim, precision
from dfdx_py.kernels.cuda import compiler

OLD, NEW = 1, 2
DEVICE = dx.device("numpy")
_FILE_EVENTS = ("open", "os.mkdir", "os.chmod", "os.rename", "os.remove", "os.rmdir")
_REFUSED = 3


class Kind(NamedTuple):
    name: str
    save: Callable
    """Takes the path and OLD or NEW."""
    read: Callable


def values(number):
    return dx.full(300, float(number), device=DEVICE)


def tensors(number):
    return {"a": values(number), "b": values(number)}


def contents(path):
    return {name: x.tolist() for name, x in io.load(path).items()}


def optimizer(number):
    weight = nn.Parameter(values(number))
    adam = optim.Adam([weight])
    adam.step((weight * weight).sum().backward())
    return adam


def plan(number):
    return precision.Plan(dx.f16, [str(number)])


def compile_new(path, number):
    """The cache never replaces an entry: what is old is to have none."""
    os.environ["DFDX_CACHE_DIR"] = str(path)
    compiler.cache_folder().mkdir(parents=True, exist_ok=True)
    if number == NEW:
        compiler.build(compiler.Instance("random.cu", "kernel"), 90)


def kinds():
    model, x = nn.Linear(2, 2, device=DEVICE), dx.ones((1, 2), device=DEVICE)
    page = precision.compare(model, x).to_html()
    binary = compiler.Binary(bytes(2000), "kernel")
    compiler.version = lambda: (13, 0)
    compiler.compiled = lambda *_: contextlib.nullcontext(SimpleNamespace(binary=lambda _: binary))
    # Rendered once, which takes far longer than the save.
    report = SimpleNamespace(to_html=lambda number: page * number)
    optimizers = {number: optimizer(number) for number in (OLD, NEW)}
    return [
        Kind("x.safetensors", lambda path, n: io.save(tensors(n), path), contents),
        Kind("shards", lambda path, n: io.save(tensors(n), path, max_shard_bytes=1), contents),
        Kind("x.npz", lambda path, n: io.save(tensors(n), path), contents),
        Kind("x.npy", lambda path, n: io.save_array(values(n), path), Path.read_bytes),
        Kind("optimizer", lambda path, n: optimizers[n].save(path), contents),
        Kind("plan.json", lambda path, n: plan(n).save(path), precision.Plan.load),
        Kind("x.html", lambda path, n: precision.Report.save_html(report, path, n), Path.read_text),
        Kind("cache", compile_new, lambda path: [*map(Path.read_bytes, path.rglob("*.kernel"))]),
    ]


def before_step(step, act):
    steps = itertools.count()

    def hook(event, arguments):
        if event in _FILE_EVENTS and next(steps) == step:
            act(arguments[0])

    sys.addaudithook(hook)


def killed_at(step):
    before_step(step, lambda _: os.kill(os.getpid(), signal.SIGKILL))


def terminated_at(step):
    before_step(step, lambda _: os.kill(os.getpid(), signal.SIGTERM))


def full_disk_at(step):
    def refuse(file):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), file)

    before_step(step, refuse)


def limited_at(step):
    """The system refuses to write past this many bytes."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (8**step - 1,) * 2)


def killed_while_writing_at(step):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    limited_at(step)


def ending(kind, path, fault, step):
    if not (child := os.fork()):
        status = 1
        try:
            fault(step)
            kind.save(path, NEW)
            status = 0
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EFBIG) and str(path) in str(error):
                status = _REFUSED
            else:
                traceback.print_exc()
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return "killed" if status < 0 else {0: "returned", _REFUSED: "raised"}.get(status, "crashed")


def outcomes(kind, folder):
    """For each fault, how often each ending left each state."""
    path = folder / kind.name

    def start():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        kind.save(path, OLD)
        return set(folder.rglob("*"))

    start()
    old = kind.read(path)
    kind.save(path, NEW)
    new, entries = kind.read(path), len([*folder.rglob("*")])

    def tried(fault, step):
        before, end = start(), ending(kind, path, fault, step)
        found = kind.read(path)
        state = "old" if found == old else "new" if found == new else "torn"
        if fault is limited_at and state == "old" and set(folder.rglob("*")) != before:
            state = "littered"
        if fault is terminated_at and len([*folder.rglob("*")]) > entries:
            state = "littered"
        kind.save(path, NEW)
        # An entry of the cache is not written again, so only another entry's save would sweep.
        if kind.name != "cache" and len([*folder.rglob("*")]) != entries:
            state = "littered for good"
        return f"{end} {state if kind.read(path) == new else 'stuck'}"

    result = {}
    # A kill shows how many steps there are, which a fault that is handled would not.
    for kill, error in (killed_at, full_disk_at), (killed_while_writing_at, limited_at):
        ends = [tried(kill, 0)]
        while ends[-1].startswith("killed"):
            ends.append(tried(kill, len(ends)))
        result[kill.__name__] = Counter(ends)
        result[error.__name__] = Counter(tried(error, step) for step in range(len(ends)))
    steps = range(result["killed_at"].total())
    result["terminated_at"] = Counter(tried(terminated_at, step) for step in steps)
    return result


if __name__ == "__main__":
    os.fsync = lambda _: None  # It matters only when the machine stops, and takes most of the time.
    print(json.dumps({kind.name: outcomes(kind, Path(sys.argv[1], "work")) for kind in kinds()}))
