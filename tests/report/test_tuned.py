import pytest

from orchestrator.report import tuned as report
from orchestrator.spec.note import Note
from orchestrator.tuning.tuned import Rejected, Tuned

NO_GAIN = Note("tune.no_gain", gain=1.0, low=0.9, high=1.1)
NO_TIME = Note("tune.out_of_budget")


@pytest.mark.parametrize(
    ("reasons", "headline"),
    [
        ([], "nothing was tried"),
        ([Note("tune.not_allowed", kind="numerics")], "nothing was tried"),
        ([NO_TIME], "before any change was tried"),
        ([NO_GAIN, NO_TIME], "before every change was tried"),
        ([NO_GAIN], "no change was found to be faster"),
    ],
)
def test_the_headline_claims_no_more_than_was_tried(capsys, reasons, headline):
    rejected = tuple(Rejected(f"change_{index}", True, why) for index, why in enumerate(reasons))
    report.show(Tuned("out", 1, "samples", 100, 100, rejected=rejected), "train", as_json=False)
    assert headline in " ".join(capsys.readouterr().out.split())
