"""The accelerators' path, on simulated devices and made-up cards."""

import importlib.util
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dualjax import InputError, sim
from dualjax.base import devices, parallel
from experiments import sweep
from experiments.bench import gpu, measure

pytestmark = pytest.mark.slow

TWO_DEVICES = {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
WORKER = """
import os
from experiments.runner import cards
cards.take_one_card()
print(os.environ["CUDA_VISIBLE_DEVICES"], os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"], flush=True)
input()
"""
LONE_MEMBERS = """
import jax, numpy as np
from dualjax.base import devices, parallel
reserved = devices.reserved
devices.reserved = lambda device, n_bytes: print(device.id) or reserved(device, n_bytes)
for _ in range(4):
    parallel.map_members(jax.numpy.add, 1.0, [np.float32(2)])
"""
ENDLESS_CELLS = """
import time
from experiments import sweep
from experiments.runner import flagfiles, workers
workers.run_cell = lambda *_: print("busy", flush=True) or time.sleep(600)
flagfiles.run(sweep.main)
"""


def python(script, *arguments, **variables):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.Popen(command, env=os.environ | variables, text=True, **pipes)


def spread(shared, member):
    """Needs far more memory than its inputs and its result."""
    return jnp.sort(jnp.sin(shared[:, None] * shared * member).ravel())[-5:].sum()


@pytest.fixture
def reservations(monkeypatch):
    sizes, reserved = [], devices.reserved
    monkeypatch.setattr(devices, "reserved", lambda d, n: sizes.append(n) or reserved(d, n))
    return sizes


def run_spread(chunk):
    members = list(np.linspace(0.1, 1, 16, dtype=np.float32))
    return parallel.map_members(spread, np.linspace(0, 1, 64), members, chunk=chunk)


def test_each_worker_takes_one_card_and_a_successor_inherits_it(tmp_path):
    def worker():
        process = python(WORKER, CUDA_VISIBLE_DEVICES="3,5", TMPDIR=str(tmp_path))
        return process, process.stdout.readline().split()

    (first, one), (second, other) = worker(), worker()
    first.kill()
    first.communicate()
    third, inherited = worker()
    for process in (second, third):
        process.communicate("\n")
    assert (one, other, inherited) == (["3", "false"], ["5", "false"], ["3", "false"])


def test_chunks_are_sized_by_the_compiled_program(monkeypatch, reservations):
    expected = run_spread(1)
    lone = reservations[0]
    assert lone >= 64 * 64 * 4
    monkeypatch.setattr(devices, "room", lambda device: 3 * lone)
    np.testing.assert_allclose(run_spread(16), expected, rtol=1e-5)
    assert max(reservations) <= 3 * lone


def test_a_chunk_that_runs_out_of_memory_is_halved(monkeypatch, reservations):
    expected, reserved = run_spread(1), devices.reserved
    limit = 1.5 * reservations[0]

    def exhausted(device, n_bytes):
        if n_bytes > limit:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return reserved(device, n_bytes)

    monkeypatch.setattr(devices, "reserved", exhausted)
    np.testing.assert_allclose(run_spread(16), expected, rtol=1e-5)
    limit = 0
    with pytest.raises(MemoryError):
        run_spread(2)


def test_lone_members_take_the_lock_and_the_devices_take_turns():
    assert python(LONE_MEMBERS, **TWO_DEVICES).communicate()[0].split() == ["0", "1", "0", "1"]


def test_an_accelerator_runs_one_program_at_a_time(monkeypatch):
    monkeypatch.setattr(devices, "on_cpu", lambda: False)
    inside = []

    def company(number):
        with devices.reserved(jax.local_devices()[0], 1):
            inside.append(number)
            time.sleep(0.01)
            others = len(inside) - 1
            inside.remove(number)
        return others

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(company, range(8))) == [0] * 8


def test_ctrl_c_does_not_wait_for_cells_in_threads(tmp_path):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a child would inherit it
    process = python(ENDLESS_CELLS, f"--output_dir={tmp_path}", **TWO_DEVICES)
    signal.signal(signal.SIGINT, before)
    assert "busy" in process.stdout.readline()
    process.send_signal(signal.SIGINT)
    errors = process.communicate(timeout=300)[1]
    assert process.returncode == 130 and "computing on 2 x cpu" in errors


def test_recogym_leaves_the_error_stream_alone(capsys):
    if importlib.util.find_spec("recogym") is None:
        pytest.skip("needs RecoGym")
    streams = set()

    def policy(counts):
        streams.add(sys.stderr)
        return np.full(np.shape(counts), 0.1)

    sim.recogym.simulate(sim.World(10), policy, 3)
    assert streams == {sys.stderr} and capsys.readouterr().err == ""


def test_a_sweep_can_insist_on_a_device(tmp_path):
    absent = "tpu" if jax.default_backend() != "tpu" else "gpu"
    with pytest.raises(InputError, match=f"--device={absent}, but JAX computes on the"):
        sweep.main([f"--device={absent}", f"--output_dir={tmp_path / 'out'}"])
    assert not (tmp_path / "out").exists()


def test_each_benchmark_line_names_its_device(capsys):
    measure.report(lambda: ["one", "two"])
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 2 and all(jax.devices()[0].device_kind in line for line in lines)


def test_make_gpu_says_that_there_is_no_gpu(monkeypatch):
    monkeypatch.setattr(gpu, "on_cpu", lambda: True)
    with pytest.raises(InputError, match="no GPU here, so nothing was checked"):
        gpu.main([])


def test_make_gpu_names_the_card_and_what_it_gets_wrong(monkeypatch, capsys):
    # The CPU's side is another process, which does not see this fault.
    faulty = gpu.KERNELS["numbers"]._replace(loss=1.01 * gpu.KERNELS["numbers"].loss)
    monkeypatch.setitem(gpu.KERNELS, "numbers", faulty)
    with pytest.raises(SystemExit, match=r"and the CPU disagree on: numbers"):
        gpu.main(["--stand_in", "--size=0.002", "--only=numbers"])
    title, _, *rows = capsys.readouterr().out.splitlines()
    assert jax.devices()[0].device_kind in title
    assert rows[0].split()[-3:] == ["1.0e-02", "1e-03", "MISMATCH"]
