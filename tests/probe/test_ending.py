"""No trial runs what follows training, and none is ended while more training is to come."""

import pytest

from orchestrator.profiling.task import ProfileTask
from orchestrator.spec.profile import Schedule

SETUP = """
import sys, subprocess, torch
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 1e-4)
def update():
    model(torch.ones(2, 4)).mean().backward(); optimizer.step()
def publish():
    subprocess.run(["echo", "PUBLISHED"])
def evaluate():
    model.eval(); model.train()
"""
ENDINGS = {
    "a loop": "for _ in range(20): update()\nevaluate()\npublish()",
    "a function": "def main():\n  for _ in range(20):\n    update()\n  publish()\nif __name__ == '__main__':\n  main()",
    "a return": "def work():\n  for n in range(99):\n    update()\n    if n == 19: return\nwork()\npublish()",
    "finally": "try:\n  for _ in range(20):\n    update()\nfinally:\n  publish()",
    "an exit": "try:\n  for n in range(99):\n    update()\n    if n == 19: sys.exit(0)\nfinally:\n  publish()",
    "its own exception": (
        "class Done(Exception): pass\ntry:\n  for n in range(99):\n    update()\n    if n == 19: raise Done\n"
        "except Done:\n  publish()"
    ),
    "a comprehension": "[update() for _ in range(20)]\npublish()",
    "two phases": (
        "for _ in range(5):\n  update()\nevaluate()\ndef more():\n  for _ in range(15): update()\nmore()\npublish()"
    ),
    "epochs in a function": "def epoch():\n  for _ in range(5): update()\nfor _ in range(4):\n  epoch()\npublish()",
    "another module": "import beside\nbeside.go(update, publish)",
    "a later fit of something else": (
        "class Probe:\n  def fit(self): pass\nfor _ in range(20): update()\nProbe().fit()\npublish()"
    ),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_short_script_is_timed_to_its_last_step_and_no_further(measure, folder, ending):
    (folder / "beside.py").write_text("def go(train, then):\n  for _ in range(20):\n    train()\n  then()\n")
    (folder / "train.py").write_text(SETUP + ENDINGS[ending])
    result = measure(seconds=30)
    assert len(result.steps) == 19  # The first of the 20 only starts the clock.
    assert "PUBLISHED" not in result.log


def test_an_error_in_training_is_the_trials_and_its_clean_up_does_not_run(sweep):
    loop = "try:\n  for n in range(99):\n    update()\n    assert n < 19, 'bad batch'\nfinally:\n  publish()"
    result = sweep(source=SETUP + loop, seconds=30)
    assert result.error.startswith("AssertionError: bad batch")
    assert "PUBLISHED" not in result.log


def test_epochs_that_a_watch_cuts_short_do_not_bring_the_script_to_its_end(measure):
    loop = "for _ in range(2):\n  for _ in torch.utils.data.DataLoader(range(10**6)):\n    update()\npublish()"
    result = measure(source=SETUP + loop, task=ProfileTask(Schedule(30, 10)), workers=2)
    assert result.whole_run.watched_steps == 20
    assert "PUBLISHED" not in result.log


TRAINERS = {
    "hugging_face": """
        import torch, transformers
        class Model(torch.nn.Linear):
            def forward(self, x): return {"loss": super().forward(x).mean()}
        class Publish(transformers.TrainerCallback):
            def on_train_end(self, *_, **__): print("PUBLISHED")
        arguments = transformers.TrainingArguments("out", max_steps=20, report_to=[], save_strategy="no")
        data = [{"x": torch.ones(4)}] * 400
        transformers.Trainer(Model(4, 1), arguments, train_dataset=data, callbacks=[Publish()]).train()
        """,
    "lightning": """
        import torch, lightning
        class Model(lightning.LightningModule):
            def __init__(self): super().__init__(); self.layer = torch.nn.Linear(4, 1)
            def training_step(self, x): return self.layer(x).mean()
            def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 1e-4)
            def on_train_end(self): print("PUBLISHED")
        lightning.Trainer(max_steps=20, logger=False).fit(Model(), torch.utils.data.DataLoader(torch.ones(99, 4)))
        """,
    "keras": """
        import keras, numpy as np
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        model.fit(np.ones((5, 4)), np.ones(5), batch_size=1)
        publish = keras.callbacks.LambdaCallback(on_train_end=lambda _: print("PUBLISHED"))
        model.fit(np.ones((15, 4)), np.ones(15), batch_size=1, callbacks=[publish])
        """,
}


@pytest.mark.slow
@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_trainers_callbacks_for_the_end_do_not_run(measure, trainer):
    result = measure(
        source=TRAINERS[trainer], seconds=300, backend="tf-mirrored" if trainer == "keras" else "torch-ddp"
    )
    assert len(result.steps) == 19
    assert "PUBLISHED" not in result.log
