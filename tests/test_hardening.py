"""Paths that lead nowhere, names that drive terminals, outputs that close, and signals during a save."""

import json
import os
import re
import signal
import sys
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support.containers import write_raw
from support.processes import run_python

import anygemm as ag
from anygemm.cli import main
from anygemm.files.atomic import write_atomically

ONES = np.ones((4, 8), np.float32)
ESCAPE = "\x1b[2J"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ag.save("in.safetensors", {"fc.weight": ONES})


def run(*arguments):
    with pytest.raises(SystemExit) as exit:
        main(arguments)
    return exit.value.code


def model_with_shard(name):
    os.mkdir("model")
    Path("model/model.safetensors.index.json").write_text(json.dumps({"weight_map": {"fc.weight": name}}))
    return "model"


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.int32, np.uint64])
@pytest.mark.parametrize(("axis", "index"), [(0, [7, -993, 5]), (1, [-1, 999]), (0, [[3, 9] * 500, [3, -1] * 500])])
def test_adding_in_place_costs_what_the_updates_do(rng, dtype, axis, index):
    index, target = np.array(index), rng.uniform(0, 99, (1000, 1000)).astype(dtype).T[::-1]
    values = rng.uniform(0, 99, index.shape if index.ndim == 2 else target.take(index, axis).shape).astype(dtype)
    expected = ag.ops.scatter_add(target, index, values, axis=axis)
    tracemalloc.start()
    ag.ops.scatter_add(target, index, values, axis=axis, out=target)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(target, expected)
    assert peak < target.nbytes / 4


@pytest.mark.parametrize("shape", [[0, 2**62], [2**31, 0, 2**31], [0] * 65])
@pytest.mark.parametrize("read", [ag.load, ag.Index.load, lambda _: ag.checkpoints.load(".")])
def test_a_shape_that_no_array_can_have(shape, read):
    write_raw(Path("in.safetensors"), {"x": {"dtype": "F32", "shape": shape, "data_offsets": [0, 0]}}, b"")
    with pytest.raises(ag.InvalidProblem, match=r"in\.safetensors"):
        read("in.safetensors")


@pytest.mark.parametrize("name", ["n" * 300, "loop", "loop/inner", "a\0b"], ids=["long", "loop", "in_loop", "null"])
def test_a_path_that_cannot_be_looked_up(name, capsys):
    os.symlink("loop", "loop")
    os.symlink("loop.safetensors", "loop.safetensors")
    path, shown = f"{name}.safetensors", re.split("[\0/]", name)[0]
    calls = [ag.load, ag.Index.load, ag.checkpoints.load, ag.Index(ONES, metric="l2").save, lambda at: ag.save(at, {})]
    for call in calls:
        with pytest.raises(ag.InvalidProblem, match=shown):
            call(path)
    with pytest.raises(ag.InvalidProblem, match=r"index\.json"):
        ag.checkpoints.load(model_with_shard(path))
    given = "in.safetensors"
    commands = [
        ("quantize", path, "out.safetensors"),
        ("quantize", given, path),
        ("quantize", "model", path),
        ("matmul", path, given, "-o", given, "--force"),
        ("matmul", given, given, "-o", path),
        ("search", given, given, "-o", path),
        ("search", path, given),
    ]
    for command in commands if "\0" not in name else ():  # No shell can pass that.
        assert run(*command) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert shown in line


def test_settings_behind_a_loop_are_not_taken_for_none():
    os.symlink("config.json", "config.json")
    with pytest.raises(ag.InvalidProblem, match=r"config\.json"):
        ag.checkpoints.load(".")


@pytest.mark.parametrize("command", [["quantize", "in.safetensors", "out.safetensors"], ["quantize", ".", "x"], ["-h"]])
@pytest.mark.parametrize("is_full", [False, True])
def test_standard_output_that_takes_nothing(monkeypatch, capsys, command, is_full):
    if is_full and not os.path.exists("/dev/full"):
        pytest.skip("there is no full device")
    reader, writer = os.pipe()
    os.close(reader)
    with (
        open(writer, "w") as pipe,
        open("/dev/full" if is_full else os.devnull, "w") as full,
        monkeypatch.context() as patch,
    ):
        patch.setattr(sys, "stdout", full if is_full else pipe)
        code = run(*command)
    complaint = "anygemm: cannot write to standard output: No space left on device\n"
    assert (code, capsys.readouterr().err) == ((1, complaint) if is_full else (141, ""))
    assert os.listdir() == ["in.safetensors"]


def test_control_characters_are_printed_escaped(capsys):
    write_raw(Path("type.safetensors"), {"x": {"dtype": ESCAPE, "shape": [0], "data_offsets": [0, 0]}}, b"")
    ag.save("name.safetensors", {f"{ESCAPE}.weight": ONES})
    commands = [
        ("quantize", model_with_shard(f"{ESCAPE}.safetensors"), "out"),
        ("quantize", "type.safetensors", "out.safetensors"),
        ("quantize", "name.safetensors", "out.safetensors"),
        ("quantize", "in.safetensors", f"{ESCAPE}.safetensors"),
        ("matmul", "in.safetensors", "in.safetensors", "--transpose-b", "-o", f"{ESCAPE}.npy"),
        ("search", f"{ESCAPE}.fps", "in.safetensors"),
    ]
    for command in commands:
        run(*command)
        printed = "".join(capsys.readouterr())
        assert "\x1b" not in printed
        assert r"\x1b[2J" in printed
    with pytest.raises(ag.Error, match=r"^cannot read \\x1b\[2J: No such"):
        ag.Index.load(ESCAPE)


def test_sigterm_cleans_up_and_the_next_save_clears_what_sigkill_left():
    printed = run_python(
        """
        import safetensors.numpy, signal
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGKILL):
            if not (child := os.fork()):
                signal.signal(signal.SIGHUP, signal.SIG_DFL)
                safetensors.numpy.save_file = lambda *_: signal.raise_signal(number)
                ag.save("in.safetensors", {})
                os._exit(0)
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), len(os.listdir()))
        """
    )
    assert printed == ["-15", "1", "-1", "1", "-9", "2"]
    ag.save("other.safetensors", {})
    assert sorted(os.listdir()) == ["in.safetensors", "other.safetensors"]
    np.testing.assert_array_equal(ag.load("in.safetensors")["fc.weight"], ONES)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_save_leaves_another_in_progress_and_a_programs_own_handler():
    def write(draft):
        draft.write_text("whole")
        ag.save("other.safetensors", {})
        assert signal.getsignal(signal.SIGTERM) is print

    before = signal.signal(signal.SIGTERM, print)
    try:
        write_atomically(Path("first"), write)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert Path("first").read_text() == "whole"
