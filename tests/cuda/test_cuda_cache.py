"""The disk cache of compiled kernels."""

import os
import subprocess
import sys

import pytest

from anygemm.cuda.runtime import cache

COMPILE = """
import hashlib
from anygemm.cuda.constants import config_header, format_type
from anygemm.cuda.runtime.compiler import KernelSource, machine_code
from anygemm.formats.table import Format
config = config_header({"BitFormat": format_type(Format.bin), "THREADS": 256, "BATCH_RANK": 1})
code = machine_code(KernelSource("row_counts.cuh", config, "sm_90a"))
assert code.startswith(b"\\x7fELF")
print(hashlib.sha256(code).hexdigest())
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYGEMM_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


def test_eight_processes_share_an_empty_cache(folder):
    pytest.importorskip("cuda.bindings")
    processes = [subprocess.Popen([sys.executable, "-c", COMPILE], stdout=subprocess.PIPE) for _ in range(8)]
    digests = {process.communicate()[0] for process in processes}
    assert [process.returncode for process in processes] == [0] * 8
    assert len(digests) == 1
    assert len(os.listdir(folder)) == 1


@pytest.mark.parametrize("kept", [0.5, 0])
def test_a_cut_file_is_rebuilt(folder, kept):
    assert cache.fetch("key", lambda: b"first" * 100) == b"first" * 100
    assert cache.fetch("key", lambda: b"unused") == b"first" * 100
    (path,) = folder.iterdir()
    os.truncate(path, int(path.stat().st_size * kept))
    assert cache.fetch("key", lambda: b"second") == b"second"
    assert cache.fetch("key", lambda: b"unused") == b"second"


def test_a_folder_that_cannot_be_written_costs_only_a_warning(folder):
    folder.write_text("a file is in the way")
    with pytest.warns(RuntimeWarning, match="ANYGEMM_CACHE_DIR"):
        assert cache.fetch("key", lambda: b"code") == b"code"
