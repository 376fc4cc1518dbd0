"""Which data sets may be fetched in workers. Each unsafe one names a word that its obstacle must hold."""

import textwrap

import pytest


def script(fetch="return self.x[i]", init="", before="", after="", loop="", loader="", members=""):
    """`loop` runs only in an epoch that no survey reaches."""

    def block(text, depth):
        return textwrap.indent(textwrap.dedent(text).strip() or "pass", "    " * depth)

    return f"""
{block(before, 0)}
class Data(Dataset):
    def __init__(self):
        self.x = torch.rand(16, 4)
{block(init, 2)}
    def __len__(self):
        return 16
    def __getitem__(self, i):
{block(fetch, 2)}
{block(members, 1)}
data = Data()
model = nn.Linear(4, 1)
{block(after, 0)}
loader = DataLoader(data, 4, {loader})
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for epoch in range(100):
    for batch in loader:
        model(batch).sum().backward()
        opt.step()
        if epoch == 50:
{block(loop, 3)}
"""


LATE = "if i > 99:\n    {}\nreturn self.x[i]"
NOISE = "class Noise:\n    calls = 0\n    def __call__(self, x):\n        {}\n        return x + 1"
TRANSFORMED = {"init": "self.transform = Noise()", "fetch": "return self.transform(self.x[i])"}

SAFE = {
    "rows of a tensor": {},
    "a TensorDataset, split and joined": {
        "after": "data = ConcatDataset([Subset(TensorDataset(data.x), [1, 2]), TensorDataset(data.x)])",
        "loader": "shuffle=True, collate_fn=lambda rows: torch.stack([row[0] for row in rows])",
    },
    "files decoded with global augmentation": {
        "before": "Image.new('L', (2, 2)).save('a.png')",
        "init": "self.root, self.samples = '.', [('a.png', 0)] * 16",
        "fetch": """
            name, label = self.samples[i]
            with open(os.path.join(self.root, name), 'rb') as file:
                image = Image.open(file).convert('L')
            if random.random() < 0.5:
                image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
            pixels = np.asarray(image, dtype=np.float32).reshape(4) / 255
            pixels += np.random.normal(size=4).astype('float32')
            pixels[0] = label
            time.sleep(0)
            return torch.from_numpy(pixels) + torch.randn(4)
        """,
    },
    "a copy changed in place by a transform": {
        "before": NOISE.format("x[0] = 0; x *= 2"),
        "init": "self.transforms = [Noise(), nn.Identity()]",
        "fetch": "x = self.x[i].clone()\nfor each in self.transforms:\n    x = each(x)\nreturn x",
    },
    "a generator made for each sample": {"fetch": "return self.x[i] + np.random.default_rng(i).random()"},
    "a helper that only the constructor calls": {
        "init": "self.names = []\nself.scan()",
        "members": "def scan(self):\n    self.names.append(1)",
        "fetch": "return self.x[i] * self.names[0]",
    },
    "settings of which the loop changes another": {
        "before": "import argparse\nargs = argparse.Namespace(scale=2, lr=1)",
        "fetch": "return self.x[i] * args.scale",
        "loop": "args.lr *= 0.1\ntorch.save({'args': vars(args)}, 'a.pt')\nprint(len(data), len(loader.dataset))",
    },
    "a collate function that sorts and pads": {
        "before": "def pad(rows, value):\n    rows.sort(key=len)\n    out = torch.stack(rows)\n"
        "    out[out == 9] = value\n    return out",
        "loader": "collate_fn=functools.partial(pad, value=0)",
    },
    "PyTorch's recipe for seeding workers": {
        "before": "def seed_worker(_):\n    seed = torch.initial_seed() % 2**32\n    np.random.seed(seed)",
        "loader": "worker_init_fn=seed_worker, num_workers=1, generator=torch.Generator(), shuffle=True",
    },
    "validation on the same tensors, and an average of the weights": {
        "after": "ema = copy.deepcopy(model)",
        "loop": "print(model(data.x).mean().item())\nfor p in ema.parameters():\n    p.data.mul_(0.9)",
    },
    "a distributed sampler": {"loader": "sampler=DistributedSampler(data)", "loop": "loader.sampler.set_epoch(epoch)"},
    "a sampler of the user's with an epoch": {
        "before": """
            class Order(Sampler):
                epoch = 0
                def set_epoch(self, epoch):
                    self.epoch = epoch
                def __iter__(self):
                    order = list(range(16))
                    random.Random(self.epoch).shuffle(order)
                    return iter(order)
        """,
        "loader": "sampler=Order()",
        "loop": "loader.sampler.set_epoch(epoch)",
    },
    "a log and checkpoints beside the files": {
        "before": "SOURCE, LOG = 'train.py', 'log.txt'",
        "fetch": "with open(SOURCE) as file:\n    return self.x[len(file.read()) % 16]",
        "loop": "open(LOG, 'a').write('x')\ntorch.save(model.state_dict(), 'last.pt')",
    },
    "a subclass that adds to its base's sample": {
        "after": "class More(Data):\n    def __getitem__(self, i):\n        x = super().__getitem__(i)\n"
        "        return x.flip(0) if torch.rand(1) < 0.5 else x\ndata = More()",
    },
    "records, cropped and busy": {
        "before": "def spin(s):\n    end = time.perf_counter() + s\n    while time.perf_counter() < end:\n        pass",
        "init": "self.records = [{'pixels': np.ones((4, 4), 'float32'), 'label': 1} for _ in range(16)]",
        "fetch": "record = self.records[i]\nspin(0)\nimage = record['pixels'].copy()\n"
        "image[:, random.randrange(4)] *= 2\nreturn torch.as_tensor(image[0])",
    },
    "a meter with the same attribute names": {
        "before": "class Meter:\n    def __init__(self):\n        self.x = []\n"
        "    def update(self, value):\n        self.x.append(value)\n        self.x = self.x[-9:]",
        "loop": "Meter().update(1)",
    },
    "a data frame": {
        "before": "import pandas as pd",
        "init": "self.table = pd.DataFrame(np.ones((16, 4)))",
        "fetch": "return torch.tensor(self.table.iloc[i].to_numpy(), dtype=torch.float32)",
    },
    "a dataclass": {
        "before": "import dataclasses\n@dataclasses.dataclass\nclass Config:\n    scale: float = 2",
        "init": "self.config = Config()",
        "fetch": "return self.x[i] * self.config.scale",
    },
}

SEEN = {
    "a cache": {"init": "self.cache = {}", "fetch": "return self.cache.setdefault(i, self.x[i])"},
    "a cache of fixed size": {"init": "self.kept = [None] * 16", "fetch": "self.kept[i] = x = self.x[i]\nreturn x"},
    "an lru_cache": {
        "before": "@functools.lru_cache\ndef load(i):\n    return torch.ones(4)",
        "fetch": "return load(i)",
    },
    "a cached method": {
        "members": "@functools.cache\ndef load(self, i):\n    return self.x[i]",
        "fetch": "return self.load(i)",
    },
    "NumPy's generator": {
        "init": "self.rng = np.random.default_rng(0)",
        "fetch": "return self.x[i] + self.rng.random()",
    },
    "Python's generator": {"before": "draw = random.Random(0).random", "fetch": "return self.x[i] + draw()"},
    "PyTorch's generator": {"init": "self.g = torch.Generator()", "fetch": "return torch.rand(4, generator=self.g)"},
    "a counter in a transform's class": {"before": NOISE.format("Noise.calls += 1"), **TRANSFORMED},
    "a cursor": {"before": "cursor = itertools.count()", "fetch": "return self.x[next(cursor) % 16]"},
    "an open file": {"init": "self.file = open('train.py', 'rb')", "fetch": "return self.x[self.file.read(1)[0] % 16]"},
    "a row changed in place": {"fetch": "row = self.x[i]\nrow += 1\nreturn row"},
    "a default argument": {
        "before": "def load(i, kept={}):\n    return kept.setdefault(i, torch.ones(4))",
        "fetch": "return load(i)",
    },
}

UNSEEN = {
    "a late counter": ("count", {"init": "self.count = 0", "fetch": LATE.format("self.count += 1")}),
    "a late attribute": ("last", {"fetch": LATE.format("self.last = i")}),
    "a late alias": ("bad", {"init": "self.bad = set()", "fetch": LATE.format("bad = self.bad; bad.add(i)")}),
    "a late global": ("total", {"before": "total = 0", "fetch": "global total\n" + LATE.format("total = 1")}),
    "a late helper": (
        "into",
        {"before": "def note(into):\n    into.append(1)\nlog = []", "fetch": LATE.format("note(log)")},
    ),
    "a late shuffle": ("order", {"init": "self.order = [1, 2]", "fetch": LATE.format("random.shuffle(self.order)")}),
    "a late setattr": ("setattr", {"fetch": LATE.format("setattr(self, 'a', 1)")}),
    "a late output argument": ("change", {"fetch": LATE.format("torch.add(self.x, 1, out=self.x)")}),
    "a late change of a transform's input": ("`x`", {"before": NOISE.format("if x[0] > 9: x.zero_()"), **TRANSFORMED}),
    "a closure of a collate function": (
        "seen",
        {
            "before": "def make():\n    seen = []\n    def collate(rows):\n        if len(rows) > 9: seen.append(1)\n"
            "        return torch.stack(rows)\n    return collate",
            "loader": "collate_fn=make()",
        },
    ),
    "a growing vocabulary": (
        "defaultdict",
        {"init": "self.ids = collections.defaultdict(int)", "fetch": LATE.format("self.ids[i]")},
    ),
    "a cache on disk": ("writes a file", {"fetch": LATE.format("np.save('a.npy', i)")}),
    "a cache in the workers that it has": ("cache", {**SEEN["a cache"], "loader": "num_workers=1"}),
    "a seed for each sample": ("seed", {"fetch": "np.random.seed(i)\nreturn self.x[i]"}),
    "a constant seed for workers": ("seed", {"loader": "worker_init_fn=lambda n: np.random.seed(n)"}),
    "asking which worker it is": ("get_worker_info", {"fetch": "get_worker_info()\nreturn self.x[i]"}),
    "the environment": ("environ", {"fetch": "return self.x[i] * int(os.environ.get('SCALE', 1))"}),
    "the live model": ("weight", {"fetch": "return self.x[i] * model.weight.detach()[0]"}),
    "a new transform": (
        "transform",
        {"before": NOISE.format("pass"), **TRANSFORMED, "loop": "loader.dataset.transform = abs"},
    ),
    "set_epoch": (
        "epoch",
        {
            "members": "epoch = 0\ndef set_epoch(self, epoch):\n    self.epoch = epoch",
            "fetch": "return self.x[i] * self.epoch",
        },
    ),
    "the loop's variable": ("level", {"before": "level = 1", "fetch": "return self.x[i] * level", "loop": "level = 2"}),
    "a dict of settings": (
        "config",
        {"before": "config = {'a': 1}", "fetch": "return self.x[i] * config['a']", "loop": "config['a'] = 2"},
    ),
    "a replay buffer": (
        "buffer",
        {
            "before": "buffer = [torch.ones(4)]",
            "init": "self.items = buffer",
            "fetch": "return self.items[-1]",
            "loop": "buffer.append(batch[0])",
        },
    ),
    "a bound method": (
        "change",
        {
            "init": "self.more = [1]",
            "fetch": "return self.x[i] * self.more[-1]",
            "after": "add = data.more.append",
            "loop": "add(2)",
        },
    ),
    "a view": ("labels", {"after": "labels = data.x.numpy()[:, 0]", "loop": "labels[:] = 0"}),
    "a helper that relabels": (
        "`x`",
        {"before": "def relabel(which):\n    which.x[0] = 0", "loop": "relabel(loader.dataset)"},
    ),
    "a holder": (
        "`x`",
        {"after": "parts = {'train': [data]}", "loop": "for part in parts['train']:\n    part.x.mul_(2)"},
    ),
    "a scheduler object": (
        "scale",
        {
            "before": "class Ramp:\n    def __init__(self, target):\n        self.target = target\n"
            "    def advance(self):\n        self.target.scale += 1",
            "init": "self.scale = 1",
            "fetch": "return self.x[i] * self.scale",
            "after": "ramp = Ramp(data)",
            "loop": "ramp.advance()",
        },
    ),
    "a partial": (
        "rows",
        {
            "before": "def clear(rows):\n    rows.zero_()",
            "after": "reset = functools.partial(clear, data.x)",
            "loop": "reset()",
        },
    ),
    "a file that the loop rewrites": (
        "file",
        {
            "before": "np.save('labels.npy', np.ones(1))",
            "fetch": "return self.x[i] * np.load('labels.npy').item()",
            "loop": "np.save('labels.npy', np.zeros(1))",
        },
    ),
    **{
        f"a file that the loop changes by {way}": (
            "file",
            {
                "before": "import os, pathlib, shutil\nnp.save('labels.npy', np.ones(1))",
                "fetch": "return self.x[i] * np.load('labels.npy').item()",
                "loop": way,
            },
        )
        for way in (
            "os.replace('next.npy', 'labels.npy')",
            "shutil.copy('next.npy', 'labels.npy')",
            "pathlib.Path('next.npy').replace('labels.npy')",
            "os.system('cp next.npy labels.npy')",
            "np.savetxt('labels.npy', np.zeros(1))",
        )
    },
    "the loader's generator seeded again": (
        "seeds",
        {
            "before": "g = torch.Generator()",
            "fetch": "return self.x[i] + random.random()",
            "loader": "generator=g",
            "loop": "g.manual_seed(0)",
        },
    ),
    "a second base with state": (
        "state",
        {"after": "class Drawn(Data, random.Random):\n    pass\ndata = Drawn()"},
    ),
    "a transform named like a method": (
        "`x`",
        {
            "before": NOISE.format("if x[0] > 9: x.zero_()")
            + "\nclass Other:\n    def transform(self, y):\n        pass",
            **TRANSFORMED,
        },
    ),
    "a thread": (
        "rows",
        {
            "before": "def refill(rows):\n    time.sleep(999)\n    rows.zero_()",
            "after": "threading.Thread(target=refill, args=[data.x], daemon=True).start()",
        },
    ),
    "a property": (
        "_level",
        {
            "members": "_level = 1\n@property\ndef level(self):\n    return self._level\n"
            "@level.setter\ndef level(self, value):\n    self._level = value",
            "fetch": "return self.x[i] * self.level",
            "loop": "data.level = 2",
        },
    ),
    "a private attribute": (
        "__seen",
        {"init": "self.__seen = []", "fetch": LATE.format("self.__seen.append(i)")},
    ),
    "a function's attribute": (
        "calls",
        {
            "before": "def load(i):\n    if i > 99:\n        load.calls = 1\n    return torch.ones(4)",
            "fetch": "return load(i)",
        },
    ),
    "its dictionary": (
        "change",
        {"init": "self.k = 1", "fetch": "return self.x[i] * self.k", "loop": "vars(data).update(k=2)"},
    ),
    "a generator of schedules": (
        "`k`",
        {
            "before": "def ramp(target):\n    yield\n    target.k = 2\n    yield",
            "init": "self.k = 1",
            "fetch": "return self.x[i] * self.k",
            "after": "schedule = ramp(data)\nnext(schedule)",
            "loop": "next(schedule)",
        },
    ),
    "a table of stages": (
        "`x`",
        {"after": "def harder(which):\n    which.x.mul_(2)\nstages = {50: harder}", "loop": "stages[epoch](data)"},
    ),
    "a method by its name": (
        "",
        {"members": "def harder(self):\n    self.x.mul_(2)", "loop": "getattr(data, 'harder')()"},
    ),
    "one of many records": (
        "change",
        {
            "before": "records = [{'k': [1]} for _ in range(999)]",
            "init": "self.some = records[500:]",
            "fetch": "return self.x[i] * self.some[i]['k'][0]",
            "loop": "for each in records:\n    each['k'][0] = 2",
        },
    ),
    "a generator among many records": (
        "Random",
        {"init": "self.many = [[1]] * 999 + [[[random.Random()]]]", "fetch": "return self.x[i] * self.many[i][0]"},
    ),
    "a subset's indices": ("indices", {"after": "data = Subset(data, list(range(16)))", "loop": "data.indices.pop()"}),
    "seeding again": ("seeds", {"fetch": "return self.x[i] + np.random.rand()", "loop": "torch.manual_seed(0)"}),
    "a sampler that the loop updates": (
        "priority",
        {
            "before": "class Hard(Sampler):\n    priority = np.ones(16)\n    def __iter__(self):\n"
            "        for _ in range(16):\n            yield int(self.priority.argmax())",
            "loader": "sampler=Hard()",
            "loop": "loader.sampler.priority[0] = 2",
        },
    ),
}


@pytest.mark.parametrize("parts", SAFE.values(), ids=SAFE)
def test_a_stateless_data_set_is_proved(finding, parts):
    found = finding("persistent_workers", script(**parts))
    assert found.verdict == "proved", found.why


@pytest.mark.parametrize("parts", SEEN.values(), ids=SEEN)
def test_state_that_was_seen_to_change_rules_workers_out(finding, parts):
    assert finding("num_workers", script(**parts)).verdict == "failed"


@pytest.mark.parametrize(("obstacle", "parts"), UNSEEN.values(), ids=UNSEEN)
def test_state_that_may_change_is_named(finding, obstacle, parts):
    found = finding("num_workers", script(**parts))
    assert (found.verdict, obstacle in found.why) == ("unproved", True), found


@pytest.mark.parametrize("name", ["persistent_workers", "prefetch_factor", "pin_memory"])
def test_every_remedy_of_a_loader_has_that_condition(finding, name):
    assert finding(name, script(loop="data.x = data.x * 2"), device="gpu").verdict == "unproved"


@pytest.mark.parametrize("second", ["next(iter(loader))", "evaluate(loader)", "preview()"])
def test_workers_do_not_last_where_passes_overlap(finding, second):
    source = script(before="def evaluate(batches):\n    list(batches)\ndef preview():\n    list(loader)", loop=second)
    assert finding("num_workers", source).verdict == "proved"
    assert "another pass" in finding("persistent_workers", source).why


TRAINING = """
model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
def train(loader):
    model.train()
    for data in loader:
        data -= 0.5
        model(data).sum().backward()
        opt.step()
"""


@pytest.mark.parametrize(("start", "verdict"), [("0", "proved"), ("self.place = self.place + 1", "unproved")])
def test_a_stream_must_not_keep_its_place(finding, start, verdict):
    stream = f"""
class Stream(IterableDataset):
    place = 0
    def __iter__(self):
        first = {start}
        for number in range(first, first + 8):
            yield torch.full((4,), float(number))
loader = DataLoader(Stream(), 4)
while True:
    train(loader)
"""
    assert finding("num_workers", TRAINING + stream).verdict == verdict


@pytest.mark.parametrize(("given", "verdict"), [("rows", "proved"), ("phases[epoch > 50]", "unproved")])
def test_a_line_that_builds_a_loader_of_other_data_later_is_not_proved(finding, given, verdict):
    epochs = f"rows = torch.rand(8, 4)\nphases = [rows, None]\nfor epoch in range(99):\n  train(DataLoader({given}, 4))"
    assert finding("num_workers", TRAINING + epochs).verdict == verdict


@pytest.mark.parametrize(("change", "verdict"), [("pass", "proved"), ("sets.SIZE = 2", "unproved")])
def test_the_users_other_files_are_read(finding, tmp_path, change, verdict):
    (tmp_path / "sets.py").write_text(
        "import torch\nSIZE = 1\nclass Rows(torch.utils.data.Dataset):\n"
        "    def __len__(self): return 8\n    def __getitem__(self, i): return torch.ones(4) * SIZE\n"
    )
    main = f"""
import sets
def main():
    loader = DataLoader(sets.Rows(), 4)
    for epoch in range(99):
        train(loader)
        if epoch == 50:
            {change}
main()
"""
    assert finding("persistent_workers", TRAINING + main).verdict == verdict
