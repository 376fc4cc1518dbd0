"""`rehearse --gpu-type` beside this GPU: five models' steps and memory, simulated and then really run."""

import json
import statistics

import transformers  # noqa: F401 (the `hf:` workloads need it, and so this part is lacking without it)

import orchestrator
from benchmarks.gpu.part import Outcome, judged
from orchestrator.errors import OrchestratorError
from orchestrator.node.hardware import describe
from orchestrator.simulated_gpu.gpus import simulated_type, type_named
from orchestrator.simulated_gpu.toolchain import find_toolchain

LLAMA = {"model_type": "llama", "hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 12}
CONFIGS = {"gpt2": {"model_type": "gpt2"}, "llama": LLAMA | {"num_attention_heads": 16}}
IMAGES = {"model_size": 64, "batch_per_worker": 64}
MODELS = {
    "mlp": {"workload": "mlp", "model_size": 4096, "batch_per_worker": 4096, "precision": "fp32"},
    "alexnet": IMAGES | {"workload": "alexnet", "params": {"image_size": 224}},
    "resnet-50": IMAGES | {"workload": "resnet", "params": {"image_size": 224, "depth": 50}},
    "gpt2": {"workload": "hf:gpt2.json", "batch_per_worker": 4},
    "llama": {"workload": "hf:llama.json", "batch_per_worker": 4},
}
"""Each fits in 16 GB."""
TOLERANCES = {"step_time_s": 0.1, "peak_memory_bytes": 0.03}
"""For the median model."""
FIGURES = ("status", "step_time_s", "step_time_low_s", "step_time_high_s", "bound", "peak_memory_bytes")


def run(folder):
    if simulated_type():
        return Outcome("lacking", why="It needs a real GPU to set the simulated one beside.")
    try:
        gpu_type = type_named(describe().gpus[0])
        find_toolchain()
    except OrchestratorError as error:
        return Outcome("lacking", why=str(error))
    for name, config in CONFIGS.items():
        (folder / f"{name}.json").write_text(json.dumps(config))
    return judge({name: side_by_side(name, gpu_type, folder) for name in MODELS})


def side_by_side(name, gpu_type, folder):
    sweep = {"base_dir": folder, "gpus": 1, "precision": "fp16", "repeats": 1, "explain": False} | MODELS[name]
    sides = {
        "simulated": orchestrator.rehearse(sweep, gpu_type=gpu_type, output=folder / f"{name}-simulated"),
        "this_gpu": orchestrator.run(sweep, output=folder / name, ray=False),
    }
    points = {side: results.summary().curves[0].points[0] for side, results in sides.items()}
    return {side: {figure: getattr(point, figure) for figure in FIGURES} for side, point in points.items()}


def judge(models):
    ran = [pair for pair in models.values() if pair["simulated"]["status"] == pair["this_gpu"]["status"] == "ok"]
    if len(ran) < len(models):
        return Outcome("failed", {"models": models}, "Not every model ran on both.")
    misses = {
        figure: statistics.median(abs(pair["simulated"][figure] / pair["this_gpu"][figure] - 1) for pair in ran)
        for figure in TOLERANCES
    }
    wrong = [f"{figure} is missed by {miss:.0%}" for figure, miss in misses.items() if miss > TOLERANCES[figure]]
    return judged({"models": models, "median_miss": misses}, wrong)
