"""What the proofs know of libraries. Whatever is not listed here is an obstacle."""

import datetime
import enum
import pathlib
import re
import sys
from functools import cache
from typing import Any

import numpy as np


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_IMMUTABLE = (bool, int, float, complex, str, bytes, type(None), type(...), range, slice, enum.Enum, re.Pattern)
_IMMUTABLE_TOO = (pathlib.PurePath, np.number, np.bool_, np.dtype, datetime.date, datetime.timedelta)
_IMMUTABLE_BY_NAME = words("torch.dtype torch.device torch.Size torch.memory_format")

STATELESS_CLASSES = (
    "torch.utils.data.dataset.",
    "torch.utils.data.sampler.",
    "torch.utils.data.distributed.",
    "torch.nn.modules.",
    "torchvision.datasets.",
    "torchvision.transforms.",
    "torchaudio.transforms.",
    "transformers.data.data_collator.",
    "transformers.trainer_utils.RemoveColumnsCollator",
    "transformers.trainer_pt_utils.LengthGroupedSampler",
    "accelerate.data_loader.BatchSamplerShard",
    "accelerate.data_loader.IterableDatasetShard",
    "accelerate.data_loader.SeedableRandomSampler",
    "orchestrator.workloads.",
)
"""Fetching changes nothing in these, though it may in what they hold."""
SEALED_CLASSES = (
    "pandas.",
    "scipy.sparse.",
    "logging.Logger",
    "logging.RootLogger",
    "tokenizers.Tokenizer",
    "transformers.tokenization_utils_base.PreTrainedTokenizerBase",
    "transformers.image_processing_base.",
    "transformers.feature_extraction_utils.",
    "datasets.arrow_dataset.Dataset",
)
"""Fetching changes nothing in these, nor in what they hold."""
INERT_BASES = (
    "builtins.",
    "abc.",
    "typing.",
    "collections.abc.",
    "collections.OrderedDict",
    "collections.UserDict",
    "argparse.",
    "types.SimpleNamespace",
    "torch.utils.data.dataset.Dataset",
    "torch.utils.data.dataset.IterableDataset",
    "torch.utils.data.sampler.Sampler",
    "torch.nn.modules.module.Module",
    "transformers.tokenization_utils_base.BatchEncoding",
    *(
        f"{package}.core.{part}."
        for package in ("lightning.pytorch", "pytorch_lightning")
        for part in ("datamodule", "hooks", "mixins")
    ),
)
"""These add no behaviour that could read an attribute which the user's code does not name."""

_PURE_MODULES = words("""
    math cmath string re json pickle io struct base64 zlib gzip hashlib csv copy itertools functools operator bisect
    collections statistics typing dataclasses glob unicodedata warnings contextlib random posixpath os.path wave
    torch torch.nn torch.nn.functional torch.nn.utils.rnn torch.fft torch.linalg torch.special torch.distributions
    torch.functional torch._C._nn torch.utils.data._utils.collate torch.utils.data.dataloader
    cv2 soundfile torchaudio tifffile
""")
_PURE_PACKAGES = (
    "numpy.",
    "scipy.",
    "PIL.",
    "skimage.",
    "librosa.",
    "imageio.",
    "einops.",
    "torchvision.transforms.",
    "torchvision.io.",
    "torchvision.datasets.folder.",
    "torchaudio.functional.",
    "transformers.data.data_collator.",
    "orchestrator.workloads.",
)
_PURE_FUNCTIONS = words("""
    time.sleep time.time time.monotonic time.perf_counter time.process_time time.thread_time os.listdir os.fspath
    pathlib.Path pandas.read_csv pandas.read_parquet pandas.isna h5py.File torch.utils.data.default_collate
    torch.distributed.get_rank torch.distributed.get_world_size torch.distributed.is_initialized
    transformers.default_data_collator transformers.trainer_utils.seed_worker
    lightning.fabric.utilities.seed.pl_worker_init_function lightning_fabric.utilities.seed.pl_worker_init_function
""")
_PURE_BUILTINS = words("""
    abs all any bin bool bytearray bytes callable chr dict divmod enumerate filter float format frozenset getattr
    hasattr hash int isinstance issubclass iter len list map max memoryview min next object open ord pow print range
    repr reversed round set slice sorted str sum super tuple type zip StopIteration Exception NotImplemented
""")
SEEDERS = words("seed manual_seed manual_seed_all set_seed seed_everything setstate set_state set_rng_state")
_LASTING = re.compile(r"set_.*|set[A-Z].*|use_.*|save.*|dump|i?m?write.*|imsave|cache|lru_cache|memmap|open_memmap")
"""Names of the pure modules' members whose effect outlasts the call."""
FILE_WRITERS = words("save tofile write writelines write_text write_bytes touch mkdir unlink rename to_csv")

MUTATORS = words("""
    append appendleft extend insert remove pop popleft popitem clear sort reverse update setdefault add discard rotate
    difference_update intersection_update symmetric_difference_update move_to_end fill put itemset setfield setflags
    byteswap paste putpixel putalpha putdata thumbnail seek __setitem__ __delitem__ __setattr__ __iadd__ __next__
""")
"""The methods by which a container, an array or an image changes itself. A tensor's end in an underscore."""
ARGUMENT_MUTATORS = words("""
    shuffle copyto put place putmask put_along_axis fill_diagonal at setattr delattr setitem delitem iadd imul next
    insort insort_left insort_right Draw rectangle circle line putText fillPoly readinto
""")
"""The functions, among those that are otherwise harmless, which change an argument."""
COPIES = words("""
    clone deepcopy astype tolist item array tensor stack cat concatenate pad pad_sequence open load loads imread
    read read_bytes read_text convert len int str bool range sum mean std zeros_like ones_like empty_like full_like
    rand_like randn_like zeros ones full randint randperm permutation default_rng Random size dim numel encode decode
    DataLoader
""")
"""The calls whose result shares nothing with their arguments."""
SHALLOW_COPIES = words("copy list tuple dict set sorted reversed zip enumerate items keys values")
_OTHER_READERS = words("""
    convert crop resize pad tokenize encode decode batch_decode encode_plus batch_encode_plus convert_tokens_to_ids
    apply_chat_template save_pretrained to_numpy to_dict iterrows toarray select info debug warning forward
""")


def path_of(value: Any) -> str:
    """Return the dotted name of a class or function."""
    return f"{getattr(value, '__module__', None) or 'numpy'}.{getattr(value, '__name__', '')}"


@cache
def is_immutable_type(kind: type) -> bool:
    return issubclass(kind, _IMMUTABLE + _IMMUTABLE_TOO) or path_of(kind) in _IMMUTABLE_BY_NAME


def is_immutable(value: Any) -> bool:
    if type(value) in (tuple, frozenset):
        return all(map(is_immutable, value))
    return is_immutable_type(type(value))  # type: ignore[arg-type]


def is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and issubclass(type(value), sys.modules["torch"].Tensor)


def is_pure(path: str) -> bool:
    """Tell whether a library's function has no lasting effect but on its arguments and the global generators."""
    module, _, name = path.rpartition(".")
    if module == "builtins":
        return name in _PURE_BUILTINS or name.endswith("Error")
    listed = module in _PURE_MODULES or path.startswith(_PURE_PACKAGES)
    return path in _PURE_FUNCTIONS or (listed and name not in SEEDERS and not _LASTING.fullmatch(name))


def is_in_place(name: str) -> bool:
    """Return whether a name ends in one underscore, as PyTorch's in-place methods do."""
    return name.endswith("_") and not name.endswith("__")


@cache
def _readers() -> frozenset[str]:
    kinds = [str, bytes, int, float, tuple, list, dict, set, re.Pattern, pathlib.Path, np.ndarray]
    kinds += [sys.modules["torch"].Tensor] if "torch" in sys.modules else []
    return frozenset(name for kind in kinds for name in dir(kind)) | _OTHER_READERS


def only_reads(method: str) -> bool:
    """Return whether a method of this name is known not to mutate a string, container, array or tensor."""
    return method in _readers() and method not in MUTATORS and not is_in_place(method)
