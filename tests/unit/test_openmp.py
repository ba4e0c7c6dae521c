"""Whether the threads spin is asked of GNU OpenMP's behaviour: a thread that has stopped spinning sleeps."""

import os
import sys

import pytest

from support.runs import succeed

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
@pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="it needs GNU OpenMP's threads")
def test_the_threads_stop_spinning_beside_work_that_starts_later_and_spin_again_after_the_run(monkeypatch):
    monkeypatch.delenv("OMP_WAIT_POLICY"), monkeypatch.delenv("OMP_NUM_THREADS")
    before, beside, after = map(int, succeed("-c", SCRIPT, program=[sys.executable]).stdout.split())
    assert beside > 2 * max(before, after)
