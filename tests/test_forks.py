"""A child that is forked while another thread is anywhere in the library can use it."""

import pytest
from support.processes import run_python

FORKING = """
    import signal, threading, time, warnings
    warnings.simplefilter("ignore", DeprecationWarning)
    ones = np.ones((64, 64), np.int8)

    def fork_during(work, check):
        thread, children = threading.Thread(target=work), []
        thread.start()
        while not children or (thread.is_alive() and len(children) < 25):
            if not (child := os.fork()):
                signal.alarm(40)
                os._exit(0 if check() else 1)
            children.append(child)
            time.sleep(0.002)
        thread.join()
        print({os.waitpid(child, 0)[1] for child in children})
"""


@pytest.mark.parametrize(
    "call",
    [
        "ag.matmul(ones, ones)[0, 0] == 64",
        "ag.topk(ones, ones, 1, metric='dot')[0][0, 0] == 64",
        "ag.ops.fft(np.ones(4))[0] == 4",
        "all(ag.plan(ones[:m], ones, device='sm_90').sku for m in (1, 20, 40, 64))",
    ],
)
def test_during_first_calls(call):
    assert run_python(f"{FORKING}    fork_during(lambda: {call}, lambda: {call})") == ["{0}"]


def test_during_an_add():
    code = """
    index, rows = ag.Index(ones, metric="dot"), np.ones((1 << 16, 64), np.int8)

    def check():
        size = len(index)
        index.add(2 * ones[:1])
        return index.search(ones[:1], 1)[1][0, 0] == size

    fork_during(lambda: [index.add(rows) for _ in range(12)], check)
    """
    assert run_python(FORKING + code) == ["{0}"]


def test_a_fork_comes_between_compilations_however_many_are_queued():
    pytest.importorskip("cuda.bindings")
    code = """
    from anygemm.cuda.runtime import nvrtc
    library, inside, done = nvrtc.library(), [], threading.Event()
    compile_program = library.nvrtcCompileProgram

    def watched(*arguments):
        inside.append(None)
        time.sleep(0.05)
        status = compile_program(*arguments)
        inside.pop()
        return status

    def compiles():
        return nvrtc.compile_program(b"__global__ void kernel() {}", {}, ["--gpu-architecture=sm_90"])[0] is not None

    def keep_compiling():
        while not done.is_set():
            compiles()

    library.nvrtcCompileProgram = watched
    for _ in range(3):
        threading.Thread(target=keep_compiling).start()
    while not inside:
        time.sleep(0.001)
    fork_during(lambda: None, lambda: not inside and compiles())
    done.set()
    """
    assert run_python(FORKING + code) == ["{0}"]
