import hashlib
import io

import pandas as pd
import pytest

from orchestrator import InputError, OrchestratorError
from orchestrator.executors.ray.jobs import delivery, fetching
from orchestrator.executors.ray.jobs.packages import archive


def results(log=b"", at=1.0, **statuses):
    trials = pd.DataFrame({"trial_id": list(statuses), "status": list(statuses.values()), "started_at": at})
    return io.BytesIO(archive({"trials.parquet": trials.to_parquet(), "logs/run.log": log}))


def trial_ids(folder):
    return list(pd.read_parquet(folder / "trials.parquet").trial_id)


def test_a_folder_is_brought_up_to_date_and_keeps_its_own_files_and_logs(tmp_path):
    assert delivery.deliver(results(b"first", a="ok", b="failed"), tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    assert delivery.deliver(results(b"second", a="ok", c="ok"), tmp_path)
    assert trial_ids(tmp_path) == ["a", "c"]
    assert {path.name for path in tmp_path.iterdir()} == {"trials.parquet", "logs", "notes.txt"}
    assert {log.read_bytes() for log in (tmp_path / "logs").iterdir()} == {b"first", b"second"}


def test_results_that_lack_a_measured_trial_replace_nothing(tmp_path):
    delivery.deliver(results(a="ok", b="ok"), tmp_path)
    assert not delivery.deliver(results(a="ok", c="ok"), tmp_path)
    assert trial_ids(tmp_path) == ["a", "b"]


def test_a_trial_that_ran_out_of_memory_may_be_measured_again(tmp_path):
    delivery.deliver(results(a="oom"), tmp_path)
    assert delivery.deliver(results(at=2.0, a="ok"), tmp_path)


def test_a_folder_of_other_files_is_refused(tmp_path):
    (tmp_path / "sweep.yaml").write_text("mine")
    for destination in (tmp_path, tmp_path / "sweep.yaml", tmp_path / "sweep.yaml/below"):
        with pytest.raises(InputError, match="Choose"):
            delivery.check_destination(destination)


class Link:
    """Cuts the first downloads short, and says nothing of it, as Ray can."""

    def __init__(self, cuts):
        self.cuts = cuts

    def download(self, node_id, filename, into):
        self.cuts -= 1
        into.write(b"whole"[: 3 if self.cuts >= 0 else None])


def test_a_short_download_is_tried_again_and_then_refused():
    offer = fetching._Offer("node", "/results", "a.zip", hashlib.sha256(b"whole").hexdigest())
    fetching._download(Link(cuts=2), offer, received := io.BytesIO())
    assert received.getvalue() == b"whole"
    with pytest.raises(OrchestratorError, match="wrong checksum"):
        fetching._download(Link(cuts=3), offer, io.BytesIO())
