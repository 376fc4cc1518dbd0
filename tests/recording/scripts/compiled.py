"""Compiles a model whole, one with many graph breaks, and a whole step. Prints what the compiler made of each."""

import torch
from torch import nn

graphs = []


def counting(graph, _inputs):
    graphs.append(sum(node.op.startswith("call") for node in graph.graph.nodes))
    return graph.forward


def broken_layer(number):
    """Make a layer of a class of its own, with a graph break."""
    names = {"torch": torch}
    exec(f"def forward(self, x):\n x = x.sin() + {number}\n torch._dynamo.graph_break()\n return x.cos()", names)
    return type(f"Broken{number}", (nn.Module,), {"forward": names["forward"]})()


def train(name, model, step_is_compiled=False):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    run = torch.compile(step, backend=counting) if step_is_compiled else step
    for _ in range(30):
        run(torch.randn(8, 4))
    print(name, graphs, float(sum(weight.detach().sum() for weight in model.parameters())))
    graphs.clear()


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
train("whole", torch.compile(model, backend=counting, fullgraph=True))
model = nn.Sequential(nn.Linear(4, 4), *map(broken_layer, range(12)))
train("broken", torch.compile(model, backend=counting))
train("step", nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)), step_is_compiled=True)
