import torch

from orchestrator.hooks.torch.private import first_trainable


def test_the_first_trainable_weight_is_the_one_that_pytorch_lists_first():
    shared = torch.nn.Linear(2, 2, bias=False)
    model = torch.nn.Sequential(torch.nn.Sequential(torch.nn.ReLU(), shared, torch.nn.Linear(2, 2)), shared)
    model.register_parameter("scale", torch.nn.Parameter(torch.ones(1)))
    model.register_module("absent", None)
    model[0].owner = model
    for weight in model.parameters():
        assert first_trainable(model) is weight
        weight.requires_grad_(False)
    assert first_trainable(model) is None
