import pytest

import narrowcast as nc
from narrowcast.driver import pipeline
from narrowcast.ir import verify
from narrowcast.support.threads import thread_count


@pytest.fixture(scope="session", autouse=True)
def private_kernel_cache(tmp_path_factory):
    """Tests compile what they run, and leave the user's cache alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NARROWCAST_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
        yield


@pytest.fixture(scope="session", autouse=True)
def every_pass_verified():
    def verified(graph):
        verify(graph)
        return graph

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "PASSES", [x for each in pipeline.PASSES for x in (verified, each)])
        yield


@pytest.fixture(params=["cpu", "reference"])
def device(request):
    return request.param


@pytest.fixture
def set_threads():
    before = thread_count()
    yield nc.set_num_threads
    nc.set_num_threads(before)
