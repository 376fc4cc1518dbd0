"""The stack sampler finds a cause from its entry in the registry alone."""

import sys

from orchestrator.profiling import stacks
from orchestrator.spec import causes


def test_time_inside_a_causes_package_is_charged_to_that_cause(monkeypatch):
    logging = causes.Cause("logging", packages=("some_tracker",))
    monkeypatch.setattr(causes, "SAMPLED", (logging,))
    monkeypatch.setitem(causes._BY_SITE_KIND, "logging", logging)
    monkeypatch.setattr(stacks, "is_users", lambda file: file == __file__)
    library = {"sys": sys}
    exec(compile("def log(): return sys._getframe()", "/site-packages/some_tracker/run.py", "exec"), library)

    [(line, kind)] = stacks.charged([library["log"](), sys._getframe()], False, ())

    assert kind == "logging"
    assert line[0] == __file__
