"""Scripts as people write them are proved, and one line more is enough to undo that."""

import pytest

from orchestrator.remedies.table import REMEDIES

TRAINER = """
import argparse, json, logging, math
from pathlib import Path
from tqdm import tqdm
log = logging.getLogger(__name__)

class Compose:
    def __init__(self, steps):
        self.steps = steps
    def __call__(self, x):
        for step in self.steps:
            x = step(x)
        return x

class Cutout:
    def __init__(self, size):
        self.size = size
    def __call__(self, x):
        mask = np.ones(4, np.float32)
        mask[: np.random.randint(self.size)] = 0
        x *= torch.from_numpy(mask)
        return x

class Files(Dataset):
    def __init__(self, root, transform=None):
        self.paths = sorted(Path(root).glob("*.npy"))
        self.labels = {path.stem: number for number, path in enumerate(self.paths)}
        self.transform = transform
    def __len__(self):
        return len(self.paths)
    def load(self, path):
        try:
            return torch.from_numpy(np.load(path))
        except OSError as error:
            log.warning(f"{path}: {error}")
            return torch.zeros(4)
    def __getitem__(self, index):
        path = self.paths[index % len(self)]
        x = self.load(path)
        if self.transform is not None:
            x = self.transform(x)
        return {"x": x, "y": self.labels[path.stem]}

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
    def forward(self, x):
        out = self.first(x)
        out += x
        return self.second(nn.functional.relu(out, inplace=True))

class Meter:
    def __init__(self):
        self.reset()
    def reset(self):
        self.sum, self.count = 0, 0
    def update(self, value):
        self.sum += value
        self.count += 1

class Trainer:
    def __init__(self, model, loader, held_out, args):
        self.model, self.loader, self.held_out, self.args = DDP(model), loader, held_out, args
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=args.lr)
        self.steps, self.history = 0, []
    def set_rate(self):
        for group in self.optimizer.param_groups:
            group["lr"] = self.args.lr * math.cos(self.steps / 1e6)
    def run_epoch(self, epoch):
        self.model.train()
        meter = Meter()
        for i, batch in enumerate(tqdm(self.loader, disable=True)):
            batch = {key: value.to("cpu") for key, value in batch.items()}
            batch["x"] /= 2
            loss = self.model(batch["x"]).square().mean() / self.args.accumulate
            loss.backward()
            meter.update(loss.item())
            self.set_rate()
            if (i + 1) % self.args.accumulate == 0 or i + 1 == len(self.loader):
                nn.utils.clip_grad_norm_(self.model.parameters(), 1)
                self.optimizer.step()
                self.optimizer.zero_grad(set_to_none=True)
                self.steps += 1
            if epoch == 50:
                pass  # late
        return meter.sum / meter.count
    @torch.no_grad()
    def evaluate(self):
        self.model.eval()
        return sum(self.model(batch["x"]).sum().item() for batch in self.held_out) / len(self.held_out.dataset)
    def fit(self):
        for epoch in range(self.args.epochs):
            self.history.append((self.run_epoch(epoch), self.evaluate()))
            json.dump(self.history, open(self.args.output / "history.json", "w"))
            torch.save(self.model.module.state_dict(), self.args.output / "last.pt")

def loader_of(data, shuffle):
    return DataLoader(data, batch_size=2, shuffle=shuffle)

def main():
    args = argparse.Namespace(lr=0.01, epochs=99, accumulate=2, root=".", output=Path("."), seed=0)
    torch.manual_seed(args.seed)
    for number in range(10):
        np.save(f"{number}.npy", np.ones(4, np.float32))
    train = Files(args.root, Compose([lambda x: x + torch.randn(4), Cutout(2)]))
    Trainer(Block(), loader_of(train, True), loader_of(Files(args.root), False), args).fit()

if __name__ == "__main__":
    main()
"""
BY_STEPS = """
config = {"width": 4, "rate": 0.1, "micro": 2}
x, y = torch.rand(32, 4), torch.rand(32, 1)
data = TensorDataset(x, y)
loader = DataLoader(data, 4, sampler=(sampler := DistributedSampler(data)))

def forever(loader):
    for epoch in itertools.count():
        sampler.set_epoch(epoch)
        yield from loader

model = DDP(nn.Linear(config["width"], 1))
ema = copy.deepcopy(model.module)
optimizer = torch.optim.SGD(model.parameters(), lr=config["rate"])
criterion, batches = nn.MSELoss(), forever(loader)
for step in range(999):
    for micro in range(config["micro"]):
        inputs, targets = next(batches)
        criterion(model(inputs), targets).backward()
        if step == 500:
            pass  # late
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
    optimizer.zero_grad()
    with torch.no_grad():
        for kept, live in zip(ema.parameters(), model.parameters()):
            kept.lerp_(live, 0.01)
        error = criterion(ema(x[:8]), y[:8])
"""
NAMES = ("num_workers", "persistent_workers", "no_sync")
DATA = set(NAMES[:2])


@pytest.mark.parametrize(
    ("source", "late", "unproved"),
    [
        (TRAINER, "pass", set()),
        (TRAINER, "self.loader.dataset.transform.steps[1].size = 4", DATA),
        (TRAINER, "del self.loader.dataset.paths[0]", DATA),
        (TRAINER, "self.loader.dataset.labels.update(a=1)", DATA),
        (TRAINER, "next(iter(self.loader))", {"persistent_workers"}),
        (TRAINER, "self.optimizer.step()", {"no_sync"}),
        (BY_STEPS, "pass", set()),
        (BY_STEPS, "y[:] = model(x).detach()", DATA),
        (BY_STEPS, "data.tensors = (x, -y)", DATA),
        (BY_STEPS, "x -= x.mean()", DATA),
        (BY_STEPS, "list(loader)", {"persistent_workers"}),
        (BY_STEPS, "config['micro'] = 4", {"no_sync"}),
        (BY_STEPS, "nn.utils.clip_grad_norm_(model.parameters(), 1)", {"no_sync"}),
    ],
    ids=lambda value: {TRAINER: "trainer", BY_STEPS: "steps"}.get(value, value) if isinstance(value, str) else "",
)
def test_only_what_the_late_line_touches_is_unproved(survey, source, late, unproved):
    case = survey(source.replace("pass  # late", late))
    found = {name: REMEDIES[name].change(case, REMEDIES[name].offers(case)[0]).finding for name in NAMES}
    assert {name for name, each in found.items() if each.verdict != "proved"} == unproved, [*found.values()]
