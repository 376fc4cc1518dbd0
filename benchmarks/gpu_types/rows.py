"""The published steps, each as the arguments with which `published.py` does the same work."""

import random
from dataclasses import dataclass

import pandas as pd

from orchestrator.simulated_gpu.gpus import type_named

DENSE = {
    "bigcode/gpt_bigcode-santacoder": "santacoder",
    "mistralai/Mistral-7B-v0.1": "mistral-7b",
    "NousResearch/Llama-2-70b-hf": "llama-70b",
}
NOW_ANOTHER_MODEL = {"ig_resnext101_32x48d"}
"""Today's timm maps this name to a model of a ninth its size."""


@dataclass(frozen=True)
class Row:
    source: str
    gpu_type: str
    workers: int
    model: str
    batch: int
    flags: tuple[str, ...]
    step_s: float | None
    """None if it ran out of memory."""
    allocated_bytes: float | None = None
    curve: str | None = None
    """It names the strong-scaling curve that the row lies on."""

    @property
    def arguments(self):
        return (self.model, "--batch", str(self.batch), *self.flags)

    @property
    def name(self):
        return "_".join((self.source, self.gpu_type, str(self.workers), *self.arguments)).replace("--", "")


def paik(data):
    rows = []
    for row in pd.read_csv(data / "steps/paik_ddp_vision.csv").itertuples():
        gpu_type = type_named(row.gpu)
        flags = ("--recipe", "torchvision", "--precision", row.precision, *["--channels-last"] * row.channels_last)
        curve = f"{gpu_type} {row.model} {row.precision}" if row.scaling == "strong" else None
        measured = (row.step_ms / 1000, row.peak_allocated_gib * 2**30)
        rows.append(Row("paik", gpu_type, row.gpus, row.model, row.batch_per_gpu, flags, *measured, curve))
    return rows


def fms(data):
    table = pd.read_csv(data / "steps/fms_a100_80gb.csv")
    rows = []
    for row in table[(table.framework_config == "none") & table.model_name_or_path.isin(DENSE)].itertuples():
        flags = ("--recipe", "finetune", *["--lora"] * (row.peft_method == "lora"))
        ran = pd.notna(row.train_runtime)
        measured = (row.train_runtime / 100, row.mem_peak_torch_mem_alloc_in_bytes) if ran else (None, None)
        model, batch = DENSE[row.model_name_or_path], row.per_device_train_batch_size
        rows.append(Row("fms", "A100-80GB", row.num_gpus, model, batch, flags, *measured))
    return rows


def timm(data, models):
    """Return a training row on the 3090 for each of so many models, in alternate layouts, and one of inference."""
    tables = [_timm_table(data, f"train-amp-{layout}-pt112-cu113-rtx3090") for layout in ("nchw", "nhwc")]
    inference = _timm_table(data, "infer-amp-nchw-pt291-cu128-4090")
    names = sorted(set(tables[0].index) & set(tables[1].index))
    random.Random(0).shuffle(names)
    rows = []
    for number, name in enumerate(names[:models]):
        if name in NOW_ANOTHER_MODEL:
            continue
        row = tables[number % 2].loc[name]
        flags = ("--recipe", "timm", "--size", str(int(row.train_img_size)), *["--channels-last"] * (number % 2))
        rows.append(Row("timm", "3090", 1, name, int(row.train_batch_size), flags, row.train_step_time / 1000))
        if name in inference.index and number % 4 < 2:
            row = inference.loc[name]
            flags = ("--recipe", "timm", "--size", str(int(row.infer_img_size)), "--inference")
            batch, step_s = int(row.infer_batch_size), row.infer_step_time / 1000
            rows.append(Row("timm-inference", "4090", 1, name, batch, flags, step_s))
    return rows


def _timm_table(data, name):
    return pd.read_csv(data / f"steps/timm_{name}.csv").drop_duplicates("model").set_index("model")
