"""Every private name of PyTorch's that this package relies on. Under a PyTorch that lacks one, it fails."""

import torch._dynamo  # noqa: F401 (Optimizers import this on first use: a second that the launcher can pay once.)
