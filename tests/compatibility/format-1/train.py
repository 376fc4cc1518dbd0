import sys
import time

import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 1e-4)
while True:
    model(torch.rand(int(sys.argv[1]), 4)).mean().backward()
    time.sleep(0.02)
    optimizer.step()
