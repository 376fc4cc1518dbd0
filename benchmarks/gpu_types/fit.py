"""Fits the slowdown of each kind of kernel to whole steps, and scores the rows that were left out."""

import json
import pickle
from collections import Counter

import numpy as np
import pandas as pd
from scipy.optimize import least_squares, minimize

from benchmarks.gpu_types import operators, priors
from benchmarks.gpu_types.capture import path_of, rows_to_capture
from orchestrator.analysis.answers import CurvePoint
from orchestrator.analysis.simulated import with_interval
from orchestrator.simulated_gpu.gpus import GPUS
from orchestrator.simulation.prices.roofline import (
    KERNEL_S,
    SHIPPED,
    UNPRICED_ERROR,
    kernels_of,
    peak_rate,
    roofline_s,
    share_of,
)
from orchestrator.simulation.prices.work import work_of

CREDIT = (
    "Fitted by benchmarks/gpu_types to timings published by NVIDIA (ai-dynamo/aiconfigurator, Apache-2.0), the authors "
    "of NeuSight (sitar-lab/NeuSight, MIT), Ross Wightman (huggingface/pytorch-image-models, Apache-2.0), the authors "
    "of foundation-model-stack/fms-acceleration (Apache-2.0) and of willgpaik/pytorch-ddp-scaling-benchmark (MIT). "
    "A GPU's shares that are not listed under `timed` are assumed."
)
SOURCES = ("paik", "fms", "timm")
ROW_SPREAD = 0.07
"""Of the logarithm of a step. A row that misses by much more counts for less."""
FOLDS = 4
Z_80 = 1.2816


class Steps:
    """The captured steps, as one table of kernels."""

    def __init__(self, data, work, models):
        captured = {row: path_of(work, row) for row in rows_to_capture(data, models)}
        captured = {row: pickle.loads(path.read_bytes()) for row, path in captured.items() if path.exists()}
        self.statuses = Counter((row.source, step.status) for row, step in captured.items())
        captured = {row: step for row, step in captured.items() if step.status == "ok"}
        self.rows = list(captured)
        self.real_s = np.array([row.step_s for row in captured])
        self.host_s = np.array([step.host_s for step in captured.values()])
        self.fixed_s = np.array([step.other_s for step in captured.values()])
        self.source = np.array([row.source for row in captured])
        kernels = []
        for number, (row, step) in enumerate(captured.items()):
            gpu = GPUS[row.gpu_type]
            for call, count in step.calls:
                works = work_of(call, gpu)
                self.fixed_s[number] += count * kernels_of(call, works) * KERNEL_S
                for kind, unit, operations, size_bytes in works:
                    at_peak = (operations / peak_rate(row.gpu_type, unit), size_bytes / gpu.memory_gb_per_s / 1e9)
                    kernels.append(
                        (number, row.gpu_type, call.name, kind, share_of(unit), *(count * s for s in at_peak))
                    )
        self.kernels = pd.DataFrame(
            kernels, columns=["row", "gpu", "name", "kind", "share", "arithmetic_s", "memory_s"]
        )
        group_of, groups = pd.factorize(pd.MultiIndex.from_frame(self.kernels[["gpu", "kind", "share"]]))
        self.convolves = self.kernels.name.str.startswith("convolution").to_numpy()
        self._groups = group_of, list(groups)

    def kernels_s(self, constants):
        group_of, groups = self._groups
        gpus, kinds = constants["gpus"], constants["kinds"]
        arithmetic = np.array([kinds[kind]["arithmetic"] / gpus[gpu][share] for gpu, kind, share in groups])
        memory = np.array([kinds[kind]["memory"] / gpus[gpu]["memory"] for gpu, kind, _ in groups])
        arithmetic_s, memory_s = self.kernels.arithmetic_s.to_numpy(), self.kernels.memory_s.to_numpy()
        return roofline_s(arithmetic_s * arithmetic[group_of], memory_s * memory[group_of])

    def device_s(self, constants):
        return self.fixed_s + np.bincount(self.kernels.row, self.kernels_s(constants), len(self.rows))

    def misses(self, constants):
        return np.log(np.maximum(self.device_s(constants), self.host_s) / self.real_s)

    def of(self, source):
        return np.char.startswith(self.source, source)


def starting_constants(timed):
    """Return the priors, with the shares that single operators' timings give."""
    gpus = {}
    for gpu_type in GPUS:
        known = {}
        for alike in reversed([gpu_type, *priors.SAME_CHIP.get(gpu_type, ())]):
            known |= timed[alike]
        gpus[gpu_type] = priors.SHARES | priors.OWN_SHARES.get(gpu_type, {}) | known | {"timed": sorted(known)}
    kinds = {kind: {"arithmetic": arithmetic, "memory": memory} for kind, (arithmetic, memory) in priors.KINDS.items()}
    return {"credit": CREDIT, "gpus": gpus, "kinds": kinds}


def fitted(steps, chosen, start):
    """Return the most probable constants, given the chosen rows and the priors."""
    gpu_types = sorted({row.gpu_type for row, is_chosen in zip(steps.rows, chosen, strict=True) if is_chosen})
    free = [("kinds", kind, part) for kind in start["kinds"] for part in ("arithmetic", "memory")]
    for gpu_type in gpu_types:
        free += [
            ("gpus", gpu_type, share) for share in ("matmul", "memory") if share not in start["gpus"][gpu_type]["timed"]
        ]
    spreads = np.array([_spread(table, name) for table, name, _ in free])

    def constants_at(deviations):
        constants = json.loads(json.dumps(start))
        for (table, name, part), factor in zip(free, np.exp(deviations * spreads), strict=True):
            constants[table][name][part] *= float(factor)
        return constants

    def residuals(deviations):
        misses = steps.misses(constants_at(deviations))[chosen] / ROW_SPREAD
        return np.concatenate([np.sign(misses) * np.sqrt(4 * np.log1p(misses**2 / 3)), deviations])  # Student's t

    constants = constants_at(least_squares(residuals, np.zeros(len(free)), ftol=1e-3).x)
    for table, gpu_type, share in free:
        if table == "gpus":
            for alike in (gpu_type, *priors.SAME_CHIP.get(gpu_type, ())):
                own = constants["gpus"][alike]
                if share not in own["timed"]:
                    own |= {share: constants["gpus"][gpu_type][share], "timed": sorted([*own["timed"], share])}
    for gpu_type in gpu_types:
        constants["gpus"][gpu_type]["timed"].append("steps")
    return constants


def _spread(table, name):
    if table == "gpus":
        return priors.SHARE_SPREAD
    return priors.ANCHORED_SPREAD if name in priors.ANCHORED else priors.KIND_SPREAD


def cross_validated(steps, chosen, start):
    """Return each row's miss under constants that were fitted without its model."""
    models = pd.factorize(np.array([row.model for row in steps.rows]))[0]
    misses = np.zeros(len(steps.rows))
    for fold in range(FOLDS):
        left_out = models % FOLDS == fold
        misses[left_out] = steps.misses(fitted(steps, chosen & ~left_out, start))[left_out]
    return misses


def with_errors(constants, steps, chosen, misses):
    """Add the errors whose 80% intervals hold 80% of the chosen rows: one for convolutions, and one for the rest."""
    seconds = steps.kernels_s(constants)
    convolving = np.bincount(steps.kernels.row, seconds * steps.convolves) / np.bincount(steps.kernels.row, seconds)

    def pinball_loss(logarithms):
        in_convolutions, otherwise = np.exp(logarithms)
        beyond = (np.abs(misses) - Z_80 * (convolving * in_convolutions + (1 - convolving) * otherwise))[chosen]
        return np.maximum(0.8 * beyond, -0.2 * beyond).sum()

    errors = np.exp(minimize(pinball_loss, np.log([0.1, 0.1]), method="Nelder-Mead").x).tolist()
    errors = [max(error, priors.LEAST_ERROR) for error in errors]
    return constants | {"errors": {"convolution": errors[0], "other": errors[1], "assumed": priors.SHARE_SPREAD}}


def coverage(steps, constants):
    """Return for each row whether the interval that the product would give holds the real step."""
    is_timed = [
        {"memory" if share == "lanes" else share, "steps"} <= set(constants["gpus"][gpu]["timed"])
        for gpu, share in zip(steps.kernels.gpu, steps.kernels.share, strict=True)
    ]
    errors = np.where(steps.convolves, constants["errors"]["convolution"], constants["errors"]["other"])
    errors = np.hypot(errors, np.where(is_timed, 0, constants["errors"]["assumed"]))
    errors = np.where(steps.kernels.kind == "unpriced", UNPRICED_ERROR, errors)
    seconds = steps.kernels_s(constants)
    errors = np.bincount(steps.kernels.row, errors * seconds) / np.bincount(steps.kernels.row, seconds)
    held = []
    for device_s, host_s, error, real_s in zip(
        steps.device_s(constants), steps.host_s, errors, steps.real_s, strict=True
    ):
        step_s = max(device_s, host_s)
        point = with_interval(
            CurvePoint(1, 1, step_time_s=step_s, device_s=device_s, host_s=host_s, device_error=error)
        )
        held.append(point.step_time_low_s <= real_s <= point.step_time_high_s)
    return np.array(held)


def score(title, misses, held=None):
    median, worst = np.quantile(np.abs(np.expm1(misses)), (0.5, 0.9))
    intervals = "" if held is None else f"; 80% intervals hold {np.mean(held):.0%}"
    bias = np.expm1(np.median(misses))
    print(
        f"{title}: {len(misses)} rows; {median:.1%} at the median, {worst:.1%} at the 90th; bias {bias:+.1%}{intervals}"
    )


def write(constants, path):
    """Write the constants to three digits, a GPU or a kind on each line."""

    def line(name, values):
        values = {key: float(f"{value:.3g}") if isinstance(value, float) else value for key, value in values.items()}
        return f"{json.dumps(name)}: {json.dumps(values)}"

    parts = [f'"credit": {json.dumps(constants["credit"])}', line("errors", constants["errors"])]
    for table in ("gpus", "kinds"):
        lines = ",\n".join(f"    {line(name, values)}" for name, values in constants[table].items())
        parts.append(f'"{table}": {{\n{lines}\n  }}')
    path.write_text("{\n  " + ",\n  ".join(parts) + "\n}\n")


def run(data, work, models, ship):
    start = starting_constants(operators.shares(data, priors.SHARES["memory"]))
    steps = Steps(data, work, models)
    print("Captured:", dict(steps.statuses))
    # The rows of inference only check the 4090: some are faster than its peaks allow for the work that we simulate.
    everything = steps.source != "timm-inference"
    by_model = cross_validated(steps, everything, start)
    for source in SOURCES:
        left_out = steps.of(source)
        others = everything & ~left_out
        # The error must not come from the source that it is scored on either.
        constants = with_errors(fitted(steps, others, start), steps, others, cross_validated(steps, others, start))
        write(constants, work / f"without-{source}.json")
        misses, held = steps.misses(constants), coverage(steps, constants)
        for name in np.unique(steps.source[left_out]):
            rows = steps.source == name
            score(f"{name} on one GPU, with no step in the fit", steps.misses(start)[rows])
            score(f"{name} on one GPU, with {source} left out", misses[rows], held[rows])
            score(f"{name} on one GPU, with its model left out", by_model[rows])
    if ship:
        write(with_errors(fitted(steps, everything, start), steps, everything, by_model), SHIPPED)
