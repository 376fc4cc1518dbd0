"""One job on two nodes as the link slows: the verdict, `doctor`, `predict --link`, and a remedy. Needs root.

python -m benchmarks.network
"""

import json
import shlex
import tempfile
from pathlib import Path

from tests.lab import lab

SWEEP = {"workload": "mlp", "model_size": 512, "batch_per_worker": 2048, "workers": [1, 2], "nodes": 2}
SWEEP |= {"repeats": 4, "seconds": 1}


def main():
    with tempfile.TemporaryDirectory() as folder, lab(nodes=2, cpus=1) as nodes:
        Path(folder, "sweep.yaml").write_text(json.dumps(SWEEP))

        def command(*arguments):
            done = nodes.orchestrator(*arguments, "--json", cwd=folder)
            assert done.returncode == 0, done.stderr
            return json.loads(done.stdout)

        def run(label, *flags):
            point = command("submit", "--address", nodes.address, "sweep.yaml", *flags)["curves"][0]["points"][-1]
            print(f"{label}: {point['verdict']}, {interval(point, 'speedup')}; cause {point['cause']}", flush=True)
            return point

        run("unshaped")
        command("submit", "--address", nodes.address, "sweep.yaml", "--workers", "1", "--output", "alone")
        for mbit in (500, 100):
            nodes.shape(f"{mbit}mbit")
            point = run(f"{mbit} Mbit/s", "--set", f"try_fixes={mbit == 100}")
            asked = ("predict", "alone", "--workers", "2", "--nodes", "2", "--link", f"{mbit}Mbit")
            predicted = command(*asked)["predictions"][0]["samples_per_s"]
            print(f"  predicted from one worker: {predicted / point['samples_per_s']:.2f} of the measured throughput")
        links = json.loads(nodes.exec(0, "orchestrator", "doctor", "--json").stdout)["links"]
        print(f"  doctor reads {[row for row in links if row['nodes'] == 2][-1]['bus_bytes_per_s'] * 8e-6:.1f} Mbit/s")
        tried = [fix for fix in point["fixes"] if fix["gain"]]
        for fix in tried:
            print(f"  {fix['name']}: {interval(fix, 'gain')}")
        best = max(tried, key=lambda fix: fix["gain"])
        again = run(f"  with {best['flags']}", *shlex.split(best["flags"]), "--set", "explain=false")
        print(f"  run as printed, it gains {again['samples_per_s'] / point['samples_per_s']:.2f}x")


def interval(found, name):
    return f"{found[name]:.2f}x ({found[f'{name}_low']:.2f} to {found[f'{name}_high']:.2f})"


if __name__ == "__main__":
    main()
