"""The processor time that this process may use: its affinity and its cgroup's CPU quota."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

PROCESS = Path("/proc/self")


class Allowance(NamedTuple):
    cores: set[int]
    quotas: dict[str, float]
    """In cores, for each cgroup that holds the process and has one."""

    def threads(self, others: "list[Allowance]") -> int:
        """An even share with the other processes that have a core or a quota in common."""
        everyone = [self, *others]
        # Cores left over stay idle: a step is as slow as its slowest rank.
        shares = [len(self.cores) // sum(bool(self.cores & each.cores) for each in everyone)]
        for group, quota in self.quotas.items():
            shares.append(math.ceil(quota) // sum(group in each.quotas for each in everyone))
        return max(min(shares), 1)


def allowance() -> Allowance:
    if hasattr(os, "sched_getaffinity"):
        return Allowance(os.sched_getaffinity(0), _quotas())
    return Allowance(set(range(os.cpu_count() or 1)), {})


def _quotas() -> dict[str, float]:
    quotas = {}
    for group, is_version_2 in _cgroups():
        names = ["cpu.max"] if is_version_2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with suppress(OSError):  # A cgroup without the CPU controller has no such file.
            quota, period = " ".join((group / name).read_text() for name in names).split()
            if quota not in ("max", "-1"):
                quotas[str(group)] = int(quota) / int(period)
    return quotas


def _cgroups() -> Iterator[tuple[Path, bool]]:
    """The folders of this process's cgroups and of their parents, whose quotas bind it too."""
    try:
        groups, mounts = (
            os.fsdecode((PROCESS / name).read_bytes()) for name in ("cgroup", "mountinfo")
        )
    except OSError:
        return
    own = {
        controller: Path(path)
        for controllers, path in re.findall(r"^\d+:([^:]*):(.*)", groups, re.MULTILINE)
        for controller in controllers.split(",")
    }
    for line in mounts.strip().split("\n"):
        place, _, system = line.partition(" - ")
        kind, *_, options = system.split(" ")
        is_version_2 = kind == "cgroup2"
        if is_version_2 or (kind == "cgroup" and "cpu" in options.split(",")):
            root, mount = (Path(_unescaped(field)) for field in place.split(" ")[3:5])
            group = own.get("" if is_version_2 else "cpu")
            # A container may see only its own part of the tree.
            if group and group.is_relative_to(root):
                inner = group.relative_to(root)
                yield from ((mount / each, is_version_2) for each in (inner, *inner.parents))


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field)
