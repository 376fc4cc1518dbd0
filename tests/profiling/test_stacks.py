import subprocess
import sys

SAMPLES_WHILE_COLLECTING = """
import gc, threading
from orchestrator.profiling import stacks

def collecting(phase, _):
    threading.local()  # Freeing one takes the lock that is held while the threads' frames are listed.

def descend(depth):
    return descend(depth - 1) if depth else sum(range(100))

samples = []
gc.callbacks.append(collecting)
gc.set_threshold(1)
stacks.INTERVAL_S = 0
stacks.sample_thread(lambda frames, seconds: samples.append(seconds))
while len(samples) < 100:
    descend(20)
"""


def test_sampling_does_not_deadlock_with_the_garbage_collector():
    subprocess.run([sys.executable, "-c", SAMPLES_WHILE_COLLECTING], check=True, timeout=60)
