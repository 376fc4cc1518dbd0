"""Which arguments a call tree points at."""

from types import SimpleNamespace

import pytest

from orchestrator.settings import suspects
from orchestrator.spec.call_tree import Frame, Stack
from orchestrator.spec.setting import Setting, SettingKey, SettingsSeen
from tests.trials import make_trial

LIBRARY = """\
def fit(self):
    self.step()
    if self.args._audit_layers:
        self.check()
    else:
        self.rest()
    self.report()
"""


def in_fit(line, *inner, phase="other", time_s):
    return Stack(
        (Frame("<module>", "train.py", 1, False), Frame("fit", "toy/loop.py", line, True), *inner), phase, time_s
    )


USERS = Frame("forward", "train.py", 9, False)
STACKS = [
    in_fit(2, Frame("save_activations", "toy/loop.py", 90, True), USERS, phase="forward", time_s=0.3),
    in_fit(7, Frame("flush_metrics", "toy/loop.py", 70, True), USERS._replace(function="write"), time_s=0.1),
    in_fit(2, Frame("step", "torch/optim/adam.py", 1, True), phase="optimizer", time_s=0.12),
    in_fit(4, Frame("check", "toy/loop.py", 50, True), time_s=0.2),
    in_fit(6, Frame("rest", "toy/loop.py", 60, True), time_s=0.03),
    in_fit(7, Frame("Writer.log_scalars", "toy/writer.py", 5, True), time_s=0.25),
]


@pytest.mark.parametrize(
    ("owner", "name", "turns_off", "share"),
    [
        ("toy", "audit_layers", False, 0.2),
        ("toy", "logging_steps", False, 0.25),
        ("toy", "logger", True, 0),
        ("toy", "save_total_limit", False, 0),
        ("toy", "flush_every_n_steps", False, 0.1),
        ("toy", "profiler", False, 1),
        ("any_optimizer", "foreach", True, 0.12),
        ("loader", "pin_memory", False, 0),
    ],
)
def test_an_argument_is_as_suspect_as_the_time_near_it(tmp_path, owner, name, turns_off, share):
    (tmp_path / "toy").mkdir()
    (tmp_path / "toy/loop.py").write_text(LIBRARY)
    setting = Setting(SettingKey("argument", owner, name), name, name, turns_off=turns_off)
    report = SimpleNamespace(settings=SettingsSeen([setting], import_path=[str(tmp_path)]))
    rank = SimpleNamespace(process=SimpleNamespace(node="node", trial=make_trial()), report=report)
    [weighed] = suspects.of_trial([rank], STACKS).settings
    assert weighed.suspicion == pytest.approx(share)
