"""Checks all that only a GPU can show, in under ten minutes on one, and writes one JSON file.

    python -m benchmarks.gpu [--output gpu.json] [PART ...]

Run it from the repository's root; the package need not be installed. It needs no network, Ray or chart library. Beside
torch, transformers and pandas, it needs only these:

    pip install landlock libcst nvidia-ml-py psutil pyarrow pydantic pytest pyyaml rich scipy wrapt

The parts `simulator` and `gpu_type` also need what the simulated GPU does: g++, and torch 2.11 or newer for CUDA 13.

Each part is a module of this package, listed in `__main__.PARTS`. It runs in a process of its own, with a time limit,
so whatever becomes of it is recorded and the rest go on. Exits with 1 unless every part is `ok`.
"""
