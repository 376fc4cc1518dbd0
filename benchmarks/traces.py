"""How long eight large traces take to read, beside HolisticTraceAnalysis's three breakdowns of the same files.

    python -m benchmarks.traces [--hta PYTHON] [--megabytes 100] [--traces FOLDER]

Each rank's trace is repeated in time until it has the size. PYTHON is that of an environment with
HolisticTraceAnalysis, which needs an older pandas than ours. Exits with 1 if we take over half of its time, need over
4 GB, or take over 1.3 times as long for each byte as at a quarter of the size.
"""

import argparse
import contextlib
import gzip
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

TRACES = Path(__file__).parents[2] / "shared/data/traces/nanogpt_8xh100"
THEIRS = """
import sys
from hta.trace_analysis import TraceAnalysis

analysis = TraceAnalysis(trace_dir=sys.argv[1])
analysis.get_temporal_breakdown(visualize=False)
analysis.get_idle_time_breakdown(ranks=list(analysis.t.traces), visualize=False)
analysis.get_gpu_kernel_breakdown(visualize=False)
"""
_ID_STRIDE = 10**7
_COUNTED = re.compile(r'("ts": |"(?:correlation|External id|id)": |ProfilerStep#)(\d+)')


def repeat(source, target, size_bytes, period_us):
    """Write a trace that holds the source's events again and again, each time with later times and new numbers."""
    content = gzip.decompress(source.read_bytes()).decode()
    head, _, rest = content.partition('"traceEvents": [')
    events, _, tail = rest.rpartition("]")
    steps = len(set(re.findall(r"ProfilerStep#\d+", events)))
    strides = {'"ts": ': period_us, "ProfilerStep#": steps}
    with target.open("w") as file:
        file.write(head + '"traceEvents": [' + events)
        for copy in range(1, -(-size_bytes // len(content))):

            def later(found, copy=copy):
                return f"{found[1]}{int(found[2]) + copy * strides.get(found[1], _ID_STRIDE)}"

            file.write("," + _COUNTED.sub(later, events))
        file.write("]" + tail)


def measured(command):
    """Run a command, and return its output, its seconds, and the peak memory of all its processes together."""
    began = time.perf_counter()
    peak_bytes = 0
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = psutil.Popen(command, stdout=output, stderr=errors)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in family))
            with contextlib.suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
                process.wait(0.1)
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            sys.exit(errors.read()[-3000:])
        return output.read(), time.perf_counter() - began, peak_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--hta", metavar="PYTHON")
    parser.add_argument("--megabytes", type=int, default=100)
    parser.add_argument("--traces", type=Path, default=TRACES, help="a folder with a .json.gz for each rank")
    parser.add_argument("--period-ms", type=int, default=230, help="longer than the traces, for all ranks alike")
    given = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        s_per_byte = []
        for megabytes in (given.megabytes // 4, given.megabytes):
            for source in given.traces.glob("*.json.gz"):
                repeat(source, Path(folder, source.stem), megabytes * 10**6, given.period_ms * 1000)
            size_bytes = sum(path.stat().st_size for path in Path(folder).iterdir())
            printed, ours_s, peak_bytes = measured([sys.executable, "-m", "orchestrator", "analyze", "--json", folder])
            s_per_byte.append(ours_s / size_bytes)
            straggler = json.loads(printed)["trace"]["straggler"]
            print(f"{size_bytes / 1e6:,.0f} MB: {ours_s:.1f} s, {peak_bytes / 1e9:.2f} GB, straggler {straggler}")
        growth = s_per_byte[1] / s_per_byte[0]
        print(f"Time for each byte, the larger over the smaller: {growth:.2f}", flush=True)
        missed = growth > 1.3 or peak_bytes > 4e9
        if given.hta:
            _, theirs_s, their_bytes = measured([given.hta, "-c", THEIRS, folder])
            print(f"HolisticTraceAnalysis: {theirs_s:.1f} s, {their_bytes / 1e9:.2f} GB.")
            print(f"We take {ours_s / theirs_s:.2f} of its time.")
            missed |= ours_s > theirs_s / 2
    sys.exit(missed)


if __name__ == "__main__":
    main()
