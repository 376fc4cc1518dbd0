"""The simulated GPU beside this one: the same script looks at each, and the two must agree."""

import math
import os
import subprocess

import transformers  # noqa: F401 (the script needs it, and so this part is lacking without it)

from benchmarks.gpu.part import Outcome, judged, printed_json
from orchestrator.errors import OrchestratorError
from orchestrator.node.hardware import describe
from orchestrator.simulated_gpu.environment import variables
from orchestrator.simulated_gpu.gpus import GPUS
from orchestrator.simulated_gpu.toolchain import find_toolchain

SCRIPT = "observe.py"
TOLERANCE = 0.05


def run(folder):
    name = describe().gpus[0]
    gpu_type = next((gpu_type for gpu_type, gpu in GPUS.items() if gpu.name == name), None)
    if not gpu_type:
        return Outcome(
            "lacking", why=f"No simulated GPU is named {name}. Add it to orchestrator/simulated_gpu/gpus.py."
        )
    try:
        find_toolchain()
    except OrchestratorError as error:
        return Outcome("lacking", why=str(error))

    here = printed_json(SCRIPT)
    try:
        env = os.environ | variables(gpu_type)
        env.pop("CUDA_VISIBLE_DEVICES", None)  # It chose among the real GPUs.
        simulated = printed_json(SCRIPT, env=env)
    except (OrchestratorError, subprocess.CalledProcessError) as error:
        return Outcome("failed", {"this_gpu": here}, f"The simulated GPU did not run: {error}")

    figures = {"gpu_type": gpu_type}
    for group in here:
        figures[group] = side_by_side(here[group], simulated[group])
    wrong = [name for name, pair in figures["claimed"].items() if not agree(pair["this_gpu"], pair["simulated"])]
    return judged(figures, wrong)


def side_by_side(here, simulated):
    return {name: {"this_gpu": value, "simulated": simulated[name]} for name, value in here.items()}


def agree(here, simulated):
    if isinstance(here, float):
        return math.isclose(here, simulated, rel_tol=TOLERANCE)
    return here == simulated
