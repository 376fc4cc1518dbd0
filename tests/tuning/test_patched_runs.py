"""A script that was really patched, and run with nothing of ours, ends three uneven epochs with its own weights."""

import json
import subprocess
import sys

import numpy as np
import pytest

from orchestrator.remedies.table import REMEDIES
from orchestrator.tuning.space import Space
from tests.tuning.test_in_ranks import offered, surveyed  # noqa: F401

pytestmark = pytest.mark.slow

TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]
TORCH = """
import sys, torch, torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

class Data(torch.utils.data.Dataset):
    def __len__(self): return 110  # 19 batches on each rank, of which the last is short
    def __getitem__(self, i): return torch.arange(32.0).reshape(2, 4, 4).mul(i).sin()

dist.init_process_group("gloo")
torch.set_num_threads(2)
torch.manual_seed(0)
net = nn.Sequential(nn.Conv2d(2, 3, 3), nn.Tanh(), nn.Flatten(), nn.Linear(12, 1))
model = DistributedDataParallel(net)
data = Data()
loader = DataLoader(data, 3, sampler=DistributedSampler(data))
opt = torch.optim.AdamW(net.parameters(), lr=0.01)
def update():
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    opt.step()
    opt.zero_grad()
for epoch in range(int(sys.argv[1])):
    loader.sampler.set_epoch(epoch)
    for i, x in enumerate(loader):
        (model(x) - 1).square().mean().backward()
        if (i + 1) % 4 == 0:
            update()
    {leftover}
open(f"weights-{{dist.get_rank()}}", "w").write(str([v for w in net.parameters() for v in w.flatten().tolist()]))
"""
KERAS = """
import sys, keras, numpy as np, tensorflow as tf
keras.utils.set_random_seed(0)
x = np.random.rand(77, 4).astype("float32")
data = tf.data.Dataset.from_tensor_slices((x, x.sum(1))).map(lambda x, y: (2 * x, y)).batch(4)
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
model.fit(data, epochs=int(sys.argv[1]), verbose=0, callbacks={callbacks})
open("weights-0", "w").write(str(model.get_weights()[0].flatten().tolist()))
"""


def weights(folder, launcher):
    subprocess.run([*launcher, "train.py", "3"], cwd=folder, check=True, capture_output=True)
    return np.array([json.loads(path.read_text()) for path in sorted(folder.glob("weights-*"))])


def check(bench, folder, names, launcher):
    values = offered(bench)
    written = bench.patch({name: values[name] for name in names})
    assert written.left == []
    before = weights(folder, launcher)
    subprocess.run(["patch", "-p1"], input=written.diff, cwd=folder, check=True)
    assert (len(before), weights(folder, launcher)) == (bench.space.case.point.workers, pytest.approx(before, abs=1e-5))


@pytest.mark.parametrize("leftover", ["update()", "pass"])
def test_pytorch(surveyed, tmp_path, leftover):  # noqa: F811
    bench = surveyed(TORCH.format(leftover=leftover), script="train.py 9999")
    bench.space.survey.of("setup")[0].facts["gc_share"] = 0.2  # so that its remedies are offered
    bench.space = Space(bench.space.case, REMEDIES.values(), allow=())
    proved = {each.name for each in bench.space.dimensions if each.proved}
    assert proved == {
        *("gc_freeze", "no_sync", "bucket_cap_mb", "gradient_as_bucket_view", "fused", "num_threads"),
        *("num_workers", "persistent_workers", "prefetch_factor"),
    }
    check(bench, tmp_path, proved, TORCHRUN)


def test_pytorch_with_other_kernels(surveyed, tmp_path):  # noqa: F811
    optimizer = "opt = torch.optim.AdamW(net.parameters(), lr=0.01)\n"
    source = TORCH.format(leftover="update()").replace(optimizer, "").replace("model = ", f"{optimizer}model = ")
    bench = surveyed(source, script="train.py 9999", allow=["numerics"])
    check(bench, tmp_path, ["channels_last", "compile"], TORCHRUN)


def test_keras(surveyed, tmp_path):  # noqa: F811
    bench = surveyed(KERAS.format(callbacks=[]), script="train.py 9999", workers=1, allow=["numerics"])
    check(bench, tmp_path, ["prefetch", "steps_per_execution", "compile"], [sys.executable])


@pytest.mark.parametrize(
    "changes",
    [
        {
            "{callbacks}": "[keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: scale.assign_add(0))]",
            "data = ": "scale = tf.Variable(2.0)\ndata = ",
            "2 * x": "scale * x",
        },
        {
            "{callbacks}": "[], steps_per_epoch=19",
            "data = ": "seen = []\ndef note(x):\n    seen.append(1)\n    return x\ndata = ",
            "2 * x": "tf.ensure_shape(tf.numpy_function(note, [x], tf.float32), [4])",
            ".batch(4)": ".batch(4).repeat()",
        },
    ],
    ids=["a variable and a callback", "Python with state and uneven epochs"],
)
def test_keras_is_not_patched_where_steps_or_their_order_matter(surveyed, changes):  # noqa: F811
    source = KERAS
    for old, new in changes.items():
        source = source.replace(old, new)
    bench = surveyed(source, script="train.py 9999", workers=1)
    assert {each.name for each in bench.space.dimensions if not each.proved} >= {"prefetch", "steps_per_execution"}
    assert "analysed" not in str(bench.space.survey.findings)
