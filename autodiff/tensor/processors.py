"""How many processors this process may keep busy, by its affinity, its container, OpenMP's variable and threadpoolctl.

It loads nothing of the compiler, since threadpoolctl has to know of the pool before a limit is set.
"""

import functools
import os
from contextlib import suppress
from pathlib import Path, PurePosixPath

import threadpoolctl

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
UNLIMITED = 2**31


def usable() -> int:
    processors = min(os.cpu_count() or 1, _quota())
    if hasattr(os, "sched_getaffinity"):
        processors = min(processors, len(os.sched_getaffinity(0)))
    # OpenMP's variable is a list, with the outermost level first.
    setting = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return min(processors, (int(setting) if setting.isdecimal() else 0) or processors)


def allowed() -> int:
    """As `usable`, within the limit that threadpoolctl has set. The system is asked only once."""
    return min(_usable_at_first(os.getpid()), Controller.limit)


@functools.cache
def _usable_at_first(process: int) -> int:
    return usable()


def _quota() -> int:
    """The processors' worth of time that a container may use. More threads would spin it away and be paused."""
    groups = {"/"}
    with suppress(OSError, ValueError):
        for line in OWN_CGROUPS.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                groups.update(map(str, [group, *PurePosixPath(group).parents]))
    folders = [CGROUPS / mount / group.lstrip("/") for mount in ("", "cpu", "cpu,cpuacct") for group in groups]
    return min(map(_quota_in, folders))


def _quota_in(folder: Path) -> int:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # Version 2, then version 1.
        with suppress(OSError, ValueError):  # No such file, or "max".
            allowed, period = (int(word) for name in names for word in (folder / name).read_text().split())
            if allowed > 0 and period > 0:
                return -(-allowed // period)
    return UNLIMITED


class Controller(threadpoolctl.LibController):
    """The pool, as threadpoolctl sees it. That finds pools by their shared libraries, so ours goes by NumPy's."""

    user_api = internal_api = "autodiff"
    filename_prefixes = ("_multiarray_umath",)
    limit = UNLIMITED

    def get_num_threads(self) -> int:
        return min(Controller.limit, usable())

    def set_num_threads(self, num_threads: int) -> None:
        Controller.limit = UNLIMITED if num_threads >= usable() else max(1, num_threads)

    def get_version(self) -> None:
        return None


threadpoolctl.register(Controller)
