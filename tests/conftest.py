import pytest

from tests.ray_head import head


@pytest.fixture(scope="session")
def cluster():
    """One head with two CPUs, from `ray start --head`, for every test that needs Ray."""
    with head("--num-cpus=2", "--num-gpus=0") as started:
        yield started
