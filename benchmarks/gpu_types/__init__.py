"""Fits the prices of `rehearse --gpu-type` to published timings, and scores them with each source left out.

    python -m benchmarks.gpu_types capture DATA WORK    # lists each model's operators, once; it resumes
    python -m benchmarks.gpu_types fit DATA WORK        # fits, and scores timm's rows; --ship rewrites constants.json
    python -m benchmarks.gpu_types rehearse DATA WORK   # rehearses the other sources' rows, end to end; it resumes

DATA holds `operators/` and `steps/`, the published tables, which are not in this repository. WORK is any folder.
It needs torch's CUDA build, and timm, torchvision, transformers and peft.
"""
