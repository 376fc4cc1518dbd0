import argparse
from pathlib import Path

from benchmarks import gpu_types
from benchmarks.gpu_types import capture, fit, rehearse


def main():
    parser = argparse.ArgumentParser(description=gpu_types.__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("stage", choices=["capture", "fit", "rehearse"])
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--models", type=int, default=200, help="how many of timm's, drawn by a seed")
    parser.add_argument("--sources", default="paik,fms,timm", help="to capture or rehearse")
    parser.add_argument("--ship", action="store_true")
    given = parser.parse_args()
    work = given.work.absolute()
    work.mkdir(parents=True, exist_ok=True)
    if given.stage == "capture":
        capture.run(given.data, work, given.models, given.sources.split(","))
    elif given.stage == "fit":
        fit.run(given.data, work, given.models, given.ship)
    else:
        rehearse.run(given.data, work, given.sources.split(","))


main()
