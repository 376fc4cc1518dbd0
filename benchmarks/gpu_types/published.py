"""A script that trains as each source of published steps says that it did."""

import argparse
import os
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import FullyShardedDataParallel, wrap

CONFIGS = {
    "santacoder": {
        "model_type": "gpt_bigcode",
        "n_embd": 2048,
        "n_layer": 24,
        "n_head": 16,
        "n_positions": 2048,
        "vocab_size": 49280,
    },
    "mistral-7b": {"model_type": "mistral", "sliding_window": None},  # Its window is as long as the sequences.
    "llama-70b": {
        "model_type": "llama",
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "max_position_embeddings": 4096,
    },
}


def parse(arguments=None):
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("--recipe", choices=RECIPES)
    parser.add_argument("--batch", type=int)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--precision", default="fp16")
    for flag in ("--channels-last", "--inference", "--lora"):
        parser.add_argument(flag, action="store_true")
    return parser.parse_args(arguments)


def images_for(model, given):
    images = torch.randn(given.batch, 3, given.size, given.size, device="cuda")
    if given.channels_last:
        model.to(memory_format=torch.channels_last)
        images = images.contiguous(memory_format=torch.channels_last)
    return images, torch.randint(1000, (given.batch,), device="cuda")


def torchvision_step(given):
    import torchvision

    with torch.device("cuda"):
        model = torchvision.models.get_model(given.model)
    images, labels = images_for(model, given)
    model = torch.nn.parallel.DistributedDataParallel(model, device_ids=[0])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scaler = torch.amp.GradScaler(enabled=given.precision == "fp16")

    def step():
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16 if given.precision == "fp16" else torch.bfloat16):
            loss = F.cross_entropy(model(images), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        torch.cuda.synchronize()

    return step


def timm_step(given):
    import timm

    timm.layers.set_fused_attn(given.inference)  # The training rows are older than fused attention.
    with torch.device("cuda"):
        model = timm.create_model(given.model).train(not given.inference)
    images, labels = images_for(model, given)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9, nesterov=True, foreach=False)

    def step():
        optimizer.zero_grad(set_to_none=False)
        with torch.autocast("cuda", torch.float16), torch.set_grad_enabled(not given.inference):
            output = model(images)
            if not given.inference:
                F.cross_entropy(output[0] if isinstance(output, tuple) else output, labels).backward()
                optimizer.step()
        torch.cuda.synchronize()

    return step


def finetune_step(given):
    import transformers

    config = transformers.AutoConfig.for_model(**CONFIGS[given.model])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    blocks = {type(module) for module in model.modules() if type(module).__name__ in model._no_split_modules}
    policy = partial(wrap.transformer_auto_wrap_policy, transformer_layer_cls=blocks)
    if given.lora:
        import peft

        model.enable_input_require_grads()
        targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_dropout=0.1, target_modules=targets))
        policy = peft.utils.other.fsdp_auto_wrap_policy(model)
    if dist.get_world_size() > 1:
        model = FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=0)
        clip = model.clip_grad_norm_
    else:
        clip = partial(torch.nn.utils.clip_grad_norm_, list(model.cuda().parameters()))
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=2e-5)
    tokens = torch.randint(1000, (given.batch, min(4096, config.max_position_embeddings)))

    def loss_of(batch):
        """Compute the loss as Transformers did in 2024: on a shifted copy, and for GPTBigCode not in fp32."""
        logits = model(input_ids=batch, use_cache=False).logits
        if config.model_type != "gpt_bigcode":
            logits = logits.float()
        return F.cross_entropy(logits[:, :-1].contiguous().flatten(0, 1), batch[:, 1:].flatten())

    def step():
        loss_of(tokens.cuda()).backward()
        clip(1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


RECIPES = {"torchvision": torchvision_step, "timm": timm_step, "finetune": finetune_step}

if __name__ == "__main__":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    given = parse()
    step = RECIPES[given.recipe](given)
    while True:
        step()
