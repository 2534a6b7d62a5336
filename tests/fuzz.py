"""Damages the files that anygemm reads, and fails unless each either opens and works or raises an error that names it.

    python tests/fuzz.py --cases 100000

Each case has a cap on its time, and the process has one on its memory. `--case N` runs one again, with a traceback.
"""

import argparse
import collections
import contextlib
import faulthandler
import itertools
import random
import resource
import shutil
import signal
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

from support.damage import damage
from support.samples import write_samples

import anygemm as ag

MOST_SECONDS = 2  # Of processor time, so that a busy machine fails no case.
MOST_BYTES = 1 << 29  # Beyond what the process has once each sample has been read.


class TooSlow(BaseException):
    """No reader can catch it by accident."""


def cap_memory():
    with contextlib.suppress(FileNotFoundError):  # Only Linux says what is in use, and enforces the cap.
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + MOST_BYTES, resource.getrlimit(resource.RLIMIT_AS)[1]))


@contextlib.contextmanager
def capped_time():
    def interrupt(*_):
        raise TooSlow

    signal.signal(signal.SIGPROF, interrupt)
    signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
    faulthandler.dump_traceback_later(30 * MOST_SECONDS, exit=True)  # Native code never sees the signal.
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        faulthandler.cancel_dump_traceback_later()


def run_case(chance, sample, folder):
    """What came of it: "opened" or "refused". Anything else is raised."""
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(sample.folder, folder, copy_function=shutil.copyfile)
    changes = [damage(chance, folder) for _ in range(chance.choice([1, 1, 1, 2, 3]))]
    try:
        with capped_time():
            sample.use(folder)
    except (Exception, TooSlow) as error:
        if isinstance(error, ag.Error) and str(folder) in str(error):
            return "refused"
        error.add_note(f"{sample.folder.name}: {'; '.join(changes)}"[:400])
        raise
    return "opened"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--case", type=int)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    ag.set_num_threads(1)  # A thread's stack counts as memory.

    outcomes, places = collections.Counter(), set()
    with tempfile.TemporaryDirectory() as root:
        samples = write_samples(Path(root))
        for sample in samples:
            sample.use(sample.folder)
        cap_memory()
        for number in range(options.cases) if options.case is None else [options.case]:
            chance = random.Random(f"{options.seed} {number}")
            try:
                outcomes[run_case(chance, samples[number % len(samples)], Path(root, "damaged"))] += 1
            except (Exception, TooSlow) as error:
                if options.case is not None:
                    raise
                outcomes["failed"] += 1
                frames = [each for each in traceback.extract_tb(error.__traceback__) if "anygemm" in each.filename]
                place = " < ".join(f"{Path(each.filename).name}:{each.lineno}" for each in frames[:-4:-1])
                if (type(error), place) not in places:
                    places.add((type(error), place))
                    notes = itertools.chain([repr(error)[:200], place], getattr(error, "__notes__", ()))
                    print(f"--case {number} failed:", *notes, sep="\n  ", flush=True)
    print(", ".join(f"{outcomes[name]} {name}" for name in ("opened", "refused", "failed")))
    sys.exit(bool(outcomes["failed"]))


if __name__ == "__main__":
    main()
