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


def real_size_job(folder, name, **changes):
    """As the fields of a trial. GPT-2 has dropout in its attention, and the Llama has grouped heads."""
    if name == "gpt2-medium":
        keys = {"model_type": "gpt2", "n_embd": 1024, "n_layer": 24, "n_head": 16}
        job = {"precision": "bf16", "batch_per_worker": 16, "params": {"seq_len": 1024}}
    else:
        keys = {"model_type": "llama", "hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22}
        keys |= {"num_attention_heads": 32, "num_key_value_heads": 4, "vocab_size": 32000}
        job = {"precision": "fp32", "batch_per_worker": 2, "params": {"seq_len": 2048}}
    path = folder / f"{name}.json"
    path.write_text(json.dumps(keys))
    return {"workload": f"hf:{path}"} | job | changes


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
