"""Trains GPT-2 on random tokens, in mixed precision, without reading its loss.

Given a number of seconds, it clocks itself for that long and prints its rate. Otherwise it trains until it is stopped.
"""

import json
import sys
import time

import torch
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel

WARM_UP_STEPS = 10
GB_PER_SAMPLE = 5  # About three times what one takes, so that the batch fits any GPU.


def training_steps(batch):
    """Yield after each step."""
    config = GPT2Config(use_cache=False)
    with torch.device("cuda"):
        model = GPT2LMHeadModel(config).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    texts = torch.randint(config.vocab_size, (4096, config.n_positions))
    loader = DataLoader(texts, batch, shuffle=True, drop_last=True, pin_memory=True)
    while True:
        for tokens in loader:
            tokens = tokens.to("cuda", non_blocking=True)
            with torch.autocast("cuda", dtype):
                loss = model(tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield


def main():
    seconds = float(sys.argv[1]) if sys.argv[1:] else float("inf")
    batch = max(1, int(torch.cuda.get_device_properties(0).total_memory / 1e9 / GB_PER_SAMPLE))
    steps = training_steps(batch)
    for _ in range(WARM_UP_STEPS):
        next(steps)

    torch.cuda.synchronize()
    began = time.perf_counter()
    samples = 0
    while time.perf_counter() - began < seconds:
        next(steps)
        samples += batch
    torch.cuda.synchronize()
    rate = samples / (time.perf_counter() - began)
    print(json.dumps({"samples_per_s": rate, "batch": batch, "peak_memory_bytes": torch.cuda.max_memory_allocated()}))


if __name__ == "__main__":
    main()
