"""Reads the Python frames that a trace names, and tells the user's from those of libraries."""

import re
import sys
from functools import lru_cache
from typing import NamedTuple

FRAME = r"^(?P<file>.+)\((?P<line>\d+)\): (?P<function>.+)$"
_FRAME = re.compile(FRAME)
_INSTALLED = re.compile(r"(site|dist)-packages/|/lib/python\d|^<|(^|/)torchinductor_|/orchestrator/")
_LIBRARIES = frozenset(
    """accelerate albumentations apex bitsandbytes composer cv2 datasets deepspeed dgl diffusers einops fairscale
    fbgemm_gpu flash_attn fsspec functorch huggingface_hub hydra ignite ipykernel IPython keras lightning
    lightning_fabric lightning_utilities mmcv mmengine numpy omegaconf optree orchestrator pandas peft PIL
    pytorch_lightning ray safetensors scipy sklearn sympy tensorboard timm tokenizers torch torch_geometric torchao
    torchaudio torchdata torchmetrics torchrec torchvision tornado tqdm traitlets transformer_engine transformers triton
    trl typing_extensions wandb webdataset wrapt xformers""".split()  # noqa: SIM905
)
"""The profiler strips the folder that a package is installed in, so there only its name tells it from the user's."""


class Frame(NamedTuple):
    file: str
    line: int
    function: str


def frame_of(text: str) -> Frame | None:
    """Return the frame that a text such as `train.py(41): main` names, if it names one."""
    named = _FRAME.match(text)
    if not named or not int(named["line"]):
        return None
    return Frame(named["file"].replace("\\", "/"), int(named["line"]), named["function"])


def innermost_users_frame(stack: str) -> Frame | None:
    """Return the first frame of the user's in a call stack, which lists one or more, from the innermost."""
    return next(filter(None, map(_users_frame, stack.split(";"))), None)


@lru_cache(maxsize=1 << 14)
def _users_frame(text: str) -> Frame | None:
    frame = frame_of(text)
    if not frame or _INSTALLED.search(frame.file):
        return None
    package = frame.file.partition("/")[0].removesuffix(".py")
    return None if package in _LIBRARIES or package in sys.stdlib_module_names else frame
