"""Do the time and peak memory of `orchestrator analyze` grow in step with its input?

    python -m benchmarks.analyze_scale [--trials 1000,10000,100000]

Each size is a results folder with 100 steps for each trial, analysed as it would be the first time (its report is
written) and again, and a CSV of as many timings. Then a 10 MB log is read, and too large a table refused.
"""

import argparse
import itertools
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STEPS_PER_TRIAL = 100
WORKERS, ROUNDS = (1, 2, 4, 8), 5
MOST_GROWTH = 1.5
"""Of time or memory, over the growth of the input."""
SLOWEST_REFUSAL, SLOWEST_LOG = 2, 3
"""Over the time for a small table."""


def write_inputs(place, count):
    # Imported here, in a process of its own: a child's peak memory is never below its parent's.
    import numpy as np
    import pandas as pd
    import pyarrow as pa
    import pyarrow.parquet as pq

    from orchestrator.results.parquet import ROWS_PER_PART, to_arrow
    from orchestrator.spec.point import Point

    random, rows = np.random.default_rng(0), []
    for curve in range(count // (len(WORKERS) * ROUNDS)):
        batch, size = 8 * 2 ** (curve % 5), 64 + curve // 5
        for workers in WORKERS:
            point = Point("mlp", "torch-ddp", "cpu", "weak", workers, 1, batch, batch * workers, model_size=size)
            settings = point.columns() | {"status": "ok", "unit": "samples", "looks": 1, "steps": STEPS_PER_TRIAL}
            for repeat in range(ROUNDS):
                step_s = (batch * 1e-4 + (workers - 1) * 3e-3) * float(np.exp(random.normal(0, 0.03)))
                measured = {"step_time_s": step_s, "samples_per_s": batch * workers / step_s, "data_wait_s": 0.0}
                rows.append(settings | measured | {"trial_id": f"{point.id}-{repeat}", "repeat": repeat})
    (place / "results" / "steps.parquet").mkdir(parents=True)
    (place / "results" / "sweep.yaml").write_text("workload: mlp\nname: scale\n")
    pq.write_table(to_arrow("trials", rows), place / "results" / "trials.parquet")

    trials, per_part = pd.DataFrame(rows), ROWS_PER_PART // STEPS_PER_TRIAL
    for number, start in enumerate(range(0, len(trials), per_part)):
        part = trials[start : start + per_part]
        steps = part.loc[part.index.repeat(STEPS_PER_TRIAL), ["trial_id", "step_time_s", "data_wait_s"]]
        steps["step_time_s"] *= np.exp(random.normal(0, 0.05, len(steps)))
        steps = steps.assign(format_version=1, rank=0, warmup=False, samples=32)
        steps["step"] = np.tile(np.arange(STEPS_PER_TRIAL), len(part))
        table = pa.Table.from_pandas(steps, to_arrow("steps", []).schema, preserve_index=False)
        pq.write_table(table, place / "results" / "steps.parquet" / f"part-{number:06}.parquet")

    typed = {"model": "net-" + trials["model_size"].astype(str), "GPUs": trials["workers"]}
    typed |= {
        "batch per GPU": trials["batch_per_worker"],
        "step": (trials["step_time_s"] * 1e3).map("{:.4f} ms".format),
    }
    pd.DataFrame(typed).rename(columns={"step": "time per step"}).to_csv(place / "timings.csv", index=False)


def write_log(path):
    draw = random.Random(0)
    with path.open("w") as log:
        for run, workers in enumerate((1, 2), 1):
            print(f"world_size={workers}", file=log)
            for step in itertools.takewhile(lambda _, size=5e6 * run: log.tell() < size, itertools.count()):
                rate = 100 * workers**0.6 * draw.gauss(1, 0.03)
                figures = f"loss {draw.uniform(0, 11):.4f} | {rate:.1f} samples/s | step time {32_000 / rate:.1f} ms"
                print(f"2025-01-01 12:00:{step % 60:02} INFO epoch {step // 999} step {step} | {figures}", file=log)


def analyze(source, status=0):
    """Wall seconds and peak megabytes."""
    started = time.perf_counter()
    with tempfile.TemporaryFile() as errors:
        command = [sys.executable, "-m", "orchestrator", "analyze", str(source)]
        child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors)
        _, ended, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(ended)
        if child.returncode != status:
            errors.seek(0)
            sys.exit(f"analyze {source} exited with {child.returncode}:\n{errors.read().decode()}")
    return time.perf_counter() - started, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", default="1000,10000,100000", help="sizes, separated by commas")
    sizes = sorted(int(size) for size in parser.parse_args().trials.split(","))
    misses, last = [], {}
    with tempfile.TemporaryDirectory() as scratch:
        small, huge = Path(scratch, "small.csv"), Path(scratch, "huge.csv")
        small.write_text("gpus,img/s\n1,100\n2,190\n4,350\n")
        small_s, small_mb = min(analyze(small) for _ in range(3))
        print(f"{'small table':14}{3:>9,} trials {small_s:7.1f} s {small_mb:7.0f} MB")
        for size in sizes:
            place = Path(scratch, str(size))
            writer = multiprocessing.get_context("spawn").Process(target=write_inputs, args=(place, size))
            writer.start()
            writer.join()
            for kind, name in (("folder, first", "results"), ("folder, again", "results"), ("CSV", "timings.csv")):
                seconds, megabytes = analyze(place / name)
                print(f"{kind:14}{size:>9,} trials {seconds:7.1f} s {megabytes:7.0f} MB", flush=True)
                if kind in last:
                    growth = [now / then for now, then in zip((size, seconds, megabytes), last[kind], strict=True)]
                    if max(growth[1:]) > MOST_GROWTH * growth[0]:
                        misses.append(
                            "{}: {:.0f}x the input took {:.1f}x the time, {:.1f}x the memory".format(kind, *growth)
                        )
                last[kind] = size, seconds, megabytes
        write_log(Path(scratch, "train.log"))
        log_s, log_mb = min(analyze(Path(scratch, "train.log")) for _ in range(3))
        print(f"{'log':14}{10:>9,} MB     {log_s:7.1f} s {log_mb:7.0f} MB")
        if log_s > SLOWEST_LOG * small_s:
            misses.append(f"the log took {log_s / small_s:.1f}x as long as a small table")
        huge.write_text("gpus,img/s\n" + "1,100\n" * 2_000_000)
        refusal_s, _ = analyze(huge, status=2)
        print(f"{'refused':14}{2_000_000:>9,} rows   {refusal_s:7.1f} s")
        if refusal_s > SLOWEST_REFUSAL * small_s:
            misses.append(f"refusing took {refusal_s / small_s:.1f}x as long as a small table")
    sys.exit("\n".join(misses) or 0)


if __name__ == "__main__":
    main()
