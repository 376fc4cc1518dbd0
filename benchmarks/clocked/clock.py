"""A script's own clock: half a second of warm-up, then the seconds that its first argument gives."""

import sys
import time


class Clock:
    def __init__(self):
        self.seconds = float(sys.argv[1]) if sys.argv[1:] else float("inf")
        self.first = self.began = None
        self.samples = 0

    def tick(self, samples):
        """Call it after each step. Prints the rate, and returns True, once the time is up."""
        now = time.perf_counter()
        self.first = self.first or now
        if self.began is None:
            self.began = now if now - self.first > 0.5 else None
            return False
        self.samples += samples
        if now - self.began < self.seconds:
            return False
        print(f"samples/s: {self.samples / (now - self.began)}\n", end="", flush=True)
        return True
