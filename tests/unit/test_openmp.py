"""Whether the threads spin is asked of GNU OpenMP's behaviour: a thread that has stopped spinning sleeps."""

import os
import sys

import pytest

from support.runs import succeed

needs_threads = pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="it needs GNU OpenMP's threads"
)

SCRIPT = """
import resource, subprocess, sys, time, psutil, torch
from trainer.utils.openmp import giving_way

def sleeps():
    count = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    before = count()
    for _ in range(200):
        values.add_(1)
        until = time.perf_counter() + 1e-4
        while time.perf_counter() < until:
            pass
    return count() - before

psutil.Process().cpu_affinity(psutil.Process().cpu_affinity()[:2])
torch.set_num_threads(2)
values = torch.zeros(1 << 17)
spinning = sleeps()
with giving_way(), subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
    time.sleep(1)
    beside = sleeps()
    other.kill()
print(spinning, beside, sleeps())
"""


@pytest.mark.slow
@needs_threads
def test_the_threads_stop_spinning_beside_work_that_starts_later_and_spin_again_after_the_run(monkeypatch):
    monkeypatch.delenv("OMP_WAIT_POLICY"), monkeypatch.delenv("OMP_NUM_THREADS")
    before, beside, after = map(int, succeed("-c", SCRIPT, program=[sys.executable]).stdout.split())
    assert beside > 2 * max(before, after)


APART = """
import os, subprocess, sys, time
os.sched_setaffinity(0, cores := sorted(os.sched_getaffinity(0))[:2])
import psutil, torch
from contextlib import suppress
from trainer import fit
from trainer.backend import base

class Watch:
    def on_step(self, run):
        between.append(masks())
        if len(within[-1]) > 1 or time.monotonic() > until:
            run.stop()

def masks():
    found = set()
    for one in psutil.Process().threads():
        with suppress(ProcessLookupError):
            found.add(tuple(sorted(os.sched_getaffinity(one.id))))
    return sorted(found)

base.has_spinning_kernels = lambda *_: True
within, between, model = [], [], torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
model[1].weight.register_hook(lambda _: within.append(masks()))
with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
    try:
        until = time.monotonic() + 60
        fit("digits", "backend.threads=2", "train.steps=100000", "log.report=false", model=model, callbacks=[Watch()])
    finally:
        other.kill()
assert within[-1] == [(cores[0],), tuple(cores), (cores[1],)], within[-1]
assert between[-1] == [tuple(cores)], between[-1]
print("apart")
"""


@pytest.mark.slow
@needs_threads
def test_beside_other_work_two_threads_have_a_core_each_for_the_backward_pass_alone(monkeypatch):
    monkeypatch.delenv("OMP_WAIT_POLICY"), monkeypatch.delenv("OMP_NUM_THREADS")
    assert "apart" in succeed("-c", APART, program=[sys.executable]).stdout
