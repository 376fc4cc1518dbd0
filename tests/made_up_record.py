"""Writes the record of a job that never ran, whose every time is known. For tests and benchmarks."""

from dataclasses import dataclass, field

import numpy as np

from orchestrator.recording import format, reading

LINES = [
    ("train.py", 10, "compute"),
    ("train.py", 11, "backward"),
    ("train.py", 20, "compute"),
    ("train.py", 30, "checkpoint"),
]
SOURCE = [("train.py", 10, "loss = model(x)"), ("train.py", 11, "loss.backward()"), ("train.py", 20, "augment(x)")]
SAMPLE_EVERY_S = 0.02


@dataclass
class MadeUp:
    """A data-parallel job. A step is a forward pass, the latest rank's planted delay, and a backward pass."""

    ranks: int = 2
    steps: int = 400
    batch: int = 16
    forward_s: float = 0.02
    backward_s: float = 0.03
    delays: dict = field(default_factory=dict)
    """For a rank: its delay on line 20, and the range of steps that have it."""
    checkpoint: tuple = (0, 0.0)
    """Its period in steps, and what it takes rank 0."""
    noise: float = 0.02
    started_at: float = 1_700_000_000.0
    setup_s: float = 5.0
    ranks_on_node: int = 1
    window_steps: int = 20
    finished: bool = True
    seed: int = 0
    facts: dict = field(default_factory=dict)
    last_facts: dict = field(default_factory=dict)
    """By rank."""

    def write(self, folder, only=None):
        """Write the files of all ranks, or of `only` these. Return the folder."""
        random = np.random.default_rng(self.seed)
        (folder / format.RANKS).mkdir(parents=True, exist_ok=True)
        latest_s = np.max([np.zeros(self.steps), *map(self._delay_s, self.delays)], axis=0)
        training_s = (self.forward_s + self.backward_s + latest_s) * random.lognormal(0, self.noise, self.steps)
        saving_s = np.zeros(self.steps + 1)
        if self.checkpoint[0]:
            saving_s[self.checkpoint[0] :: self.checkpoint[0]] = self.checkpoint[1]
        self.wall_s = float(training_s.sum() + saving_s.sum())
        for rank in range(self.ranks) if only is None else only:
            path = folder / format.RANKS / f"{self.started_at:.0f}-{self.ranks}-{rank}{format.SUFFIX}"
            path.write_bytes(b"".join(self._frames(rank, training_s, saving_s, random)))
        return folder

    def _delay_s(self, rank):
        delay_s = np.zeros(self.steps)
        if rank in self.delays:
            seconds, steps = self.delays[rank]
            delay_s[steps.start : steps.stop] = seconds
        return delay_s

    def _frames(self, rank, training_s, saving_s, random):
        delay_s = self._delay_s(rank)
        own_saving_s = saving_s * (rank == 0)
        steps = np.zeros(self.steps, reading.STEP)
        steps["end_s"] = self.setup_s + np.cumsum(training_s + saving_s[:-1])
        steps["samples"], steps["steps"] = self.batch, 1
        steps["checkpoint_s"] = own_saving_s[:-1]
        steps["lead_s"] = self.forward_s + delay_s + own_saving_s[:-1]
        yield format.MAGIC
        yield format.facts_frame(self._first_facts(rank))

        first_steps = np.arange(0, self.steps, self.window_steps)
        plain = saving_s[:-1] == 0
        by_line = [np.full(self.steps, self.forward_s), training_s - self.forward_s - delay_s, delay_s]
        true_s = np.stack([np.add.reduceat(np.maximum(line_s, 0) * plain, first_steps) for line_s in by_line], axis=1)
        counts = random.poisson(true_s / SAMPLE_EVERY_S).tolist()
        plain_steps = np.add.reduceat(plain.astype(int), first_steps).tolist()
        saved_s = np.add.reduceat(own_saving_s[:-1], first_steps).tolist()
        for first, count, plain_count, save_s in zip(first_steps.tolist(), counts, plain_steps, saved_s, strict=True):
            rows = steps[first : first + self.window_steps]
            seconds = [one * SAMPLE_EVERY_S for one in count]
            window = format.WINDOW.pack(first, len(rows), plain_count, sum(count), sum(seconds), seconds[1])
            sampled = [format.SAMPLED.pack(line, True, line_s) for line, line_s in enumerate(seconds)]
            yield format.frame(format.STEPS, rows.tobytes())
            yield format.frame(format.SAMPLES, b"".join([window, *sampled, format.SAMPLED.pack(3, False, save_s)]))
        if self.finished:
            at_s = float(steps["end_s"][-1] + saving_s[-1])
            ending = {"at_s": at_s, "failed": False, "validation_s": 0, "pause_s": 0}
            yield format.facts_frame({"end": ending | {"checkpoint_s": float(own_saving_s[-1])}})
        yield format.facts_frame(self.last_facts.get(rank, {}))

    def _first_facts(self, rank):
        return {
            "job": "train.py",
            "arguments": "",
            "rendezvous": [None, "29500"],
            "rank": rank,
            "processes": self.ranks,
            "workers": self.ranks,
            "node": f"node{rank // self.ranks_on_node}",
            "cores": 8,
            "versions": {},
            "launched_at": self.started_at,
            "started_at": self.started_at,
            "opened_at": self.started_at + 1 + rank / 1000,
            "first_pass_s": self.setup_s,
            "backend": "torch-ddp",
            "parameters": 1000,
            "lines": LINES,
            "source": SOURCE,
        } | self.facts


def stall(steps, line, waiting, since_s=300.0, idle=True):
    """Return the facts of a rank that has taken no step for a while."""
    place = {"file": "train.py", "line": line, "code": "stuck()", "waiting": waiting}
    return {"stall": place | {"steps": steps, "since_s": since_s, "at_s": 400.0, "idle": idle}}
