"""Small Transformers configs, and every layout of four workers."""

import json

SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 256,
}
FAMILIES = {
    "llama": {"num_key_value_heads": 4},
    "qwen3": {"num_key_value_heads": 4, "head_dim": 16, "tie_word_embeddings": True},
    "gpt_neox": {},
}
LAYOUTS = {
    "ddp": ("torch-ddp", 1, {}),
    "fsdp": ("torch-fsdp", 1, {}),
    "hybrid": ("torch-fsdp", 1, {"shard_size": 2}),
    "ddp-tp2": ("torch-ddp", 2, {}),
    "fsdp-tp2": ("torch-fsdp", 2, {}),
    "tp4": ("torch-fsdp", 4, {}),
}


def config(folder, family="llama", **keys):
    """As a workload."""
    path = folder / f"{family}.json"
    path.write_text(json.dumps({"model_type": family} | SHAPE | FAMILIES.get(family, {}) | keys))
    return f"hf:{path}"


def layout(name, global_batch=8, **options):
    """As the fields of a trial."""
    backend, ways, own = LAYOUTS[name]
    batch = global_batch * ways // 4
    return {
        "backend": backend,
        "workers": 4,
        "tensor_parallel": ways,
        "options": own | options,
        "batch_per_worker": batch,
    }
