"""How many processors' time a Linux container allows this process."""

from __future__ import annotations

import contextlib
import math
from pathlib import Path


def cpu_quota(root: Path = Path("/")) -> int | None:
    """The tightest quota of its control group and of those above, rounded up; None if there is none."""
    quotas = []
    with contextlib.suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):  # Version 2 names no controller.
                # A container may be told its path on the host, and yet have its own group mounted as the root.
                mount, own = root / "sys/fs/cgroup" / ("cpu" if controllers else ""), Path(path.lstrip("/"))
                quotas += [_quota_of(mount / group) for group in (own, *own.parents)]
    return min(filter(None, quotas), default=None)


def _quota_of(group: Path) -> int | None:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # No limit is "max", or -1.
            time, period = (int(word) for name in names for word in (group / name).read_text().split())
            return math.ceil(time / period) if time > 0 < period else None
    return None
