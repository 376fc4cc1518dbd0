from types import SimpleNamespace

import pytest

from orchestrator.errors import OrchestratorError
from orchestrator.patching import around, replace


@pytest.mark.parametrize("patch", [around, replace])
def test_a_name_that_a_library_has_dropped_fails_loudly(patch):
    with pytest.raises(OrchestratorError, match="has no _renamed"):
        patch(SimpleNamespace(), "_renamed", print)
