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


WALKS_A_DEEP_STACK = """
import gc, sys, threading
from orchestrator.profiling import stacks

collected_in = set()
gc.callbacks.append(lambda *_: collected_in.add(sys._getframe(1).f_code.co_name))

def descend(depth):
    return descend(depth - 1) if depth else stacks.frames_of(threading.get_ident())

gc.set_threshold(5)
assert len(descend(200)) > 200
assert "outward" not in collected_in
"""


def test_no_finalizer_can_free_a_frame_while_it_is_read():
    subprocess.run([sys.executable, "-c", WALKS_A_DEEP_STACK], check=True, timeout=60)


FORKS_WHILE_SAMPLING = """
import gc, os, sys, threading
from orchestrator.profiling import stacks

listing, forked = threading.Event(), threading.Event()

def hold_up(event, _):
    if event == "sys._current_frames":
        listing.set()
        forked.wait()

def collects_in_child():
    if not os.fork():
        os._exit(gc.isenabled())
    return bool(os.wait()[1])

sys.addaudithook(hold_up)
sampler = threading.Thread(target=stacks.frames_of, args=[threading.get_ident()], daemon=True)
sampler.start()
listing.wait()
assert collects_in_child()
forked.set()
sampler.join()
gc.disable()
assert not collects_in_child()
"""


def test_a_fork_during_a_sample_collects_garbage_as_the_job_chose():
    subprocess.run([sys.executable, "-c", FORKS_WHILE_SAMPLING], check=True, timeout=60)
