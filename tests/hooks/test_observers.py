"""The hooks work in a plain Python process, with no trial around them."""

import json
import subprocess
import sys
import textwrap

import pytest

START = """
import json, sys
from orchestrator.hooks import builders, events
seen = {"samples": [], "fetches": 0}
events.subscribe(events.Stepped, lambda event: seen["samples"].append(event.count.samples))
events.subscribe(events.Fetched, lambda event: seen.update(fetches=seen["fetches"] + 1))
"""
END = """
seen["probe"] = [name for name in sys.modules if name.startswith(("orchestrator.probe", "orchestrator.measure.peers"))]
print(json.dumps(seen))
"""


@pytest.fixture
def observe(tmp_path):
    def run(source):
        (tmp_path / "train.py").write_text(START + textwrap.dedent(source) + END)
        ended = subprocess.run([sys.executable, tmp_path / "train.py"], capture_output=True, text=True)
        assert ended.returncode == 0, ended.stderr
        return json.loads(ended.stdout.splitlines()[-1])

    return run


def test_a_pytorch_loop_is_observed_without_a_probe(observe):
    seen = observe("""
        import torch
        from orchestrator.hooks.torch.steps import TorchObserver
        TorchObserver()
        model = torch.nn.Linear(3, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for batch in torch.utils.data.DataLoader(torch.rand(10, 3), 4):
            model(batch).sum().backward()
            optimizer.step()
    """)
    assert seen["samples"] == [4, 4, 2]
    assert seen["fetches"] == 5  # its start, three batches and its end
    assert seen["probe"] == []


@pytest.mark.slow
def test_a_keras_fit_is_observed_without_a_probe(observe):
    seen = observe("""
        import keras, numpy
        from orchestrator.hooks.tensorflow.steps import TensorFlowObserver
        TensorFlowObserver()
        model = keras.Sequential([keras.Input([3]), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        model.fit(numpy.ones((10, 3)), numpy.ones(10), batch_size=4, verbose=0)
    """)
    assert seen["samples"] == [4, 4, 2]
    assert seen["probe"] == []


def test_a_trainers_copy_of_a_loader_keeps_the_line_of_the_one_that_it_copies(observe):
    seen = observe("""
        import torch
        from accelerate.data_loader import prepare_data_loader
        from torch.utils.data import DataLoader, SubsetRandomSampler
        builders.LOADER.follow()
        rows = torch.rand(20, 3)
        loaders = [
            DataLoader(rows, 2, sampler=SubsetRandomSampler(range(10))),
            DataLoader(rows, 2, sampler=SubsetRandomSampler(range(10, 20))),
        ]
        copies = [prepare_data_loader(loader, num_processes=2, process_index=0).base_dataloader for loader in loaders]
        seen["numbers"] = [builders.LOADER.origin_of(loader).number for loader in loaders + copies]
    """)
    assert seen["numbers"] == [0, 1, 0, 1]


def test_a_loader_need_not_be_hashable(observe):
    seen = observe("""
        import dataclasses, torch
        from orchestrator.hooks.torch.loaders import LoaderObserver
        LoaderObserver()
        @dataclasses.dataclass
        class Loader(torch.utils.data.DataLoader):
            rows: int
            def __post_init__(self):
                super().__init__(range(self.rows), 2)
        list(Loader(4))
    """)
    assert seen["fetches"] == 4
