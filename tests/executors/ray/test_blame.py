"""Only what Ray itself reports is a lost worker."""

import pytest
from ray import exceptions

from orchestrator.errors import InputError, OrchestratorError
from orchestrator.executors import Lost
from orchestrator.executors.ray.cluster import blamed


def carried(error):
    return exceptions.RayTaskError("measure", "its traceback", error)


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (exceptions.ActorDiedError(), Lost),
        (carried(exceptions.ActorDiedError()), Lost),
        (carried(KeyError("ours")), OrchestratorError),
        (carried(carried(InputError("too much to send"))), InputError),
        (TypeError("ours"), OrchestratorError),
    ],
    ids=["died", "died further on", "a bug further on", "the user's", "a bug"],
)
def test_who_is_blamed(error, kind):
    assert type(blamed(error)) is kind
