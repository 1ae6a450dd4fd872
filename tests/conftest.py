import random
import sys
from collections import defaultdict

import numpy as np
import pytest

import narrowcast as nc
from narrowcast.driver import pipeline
from narrowcast.ir import verify
from narrowcast.support.threads import thread_count

FEWEST_CASES, SAMPLED_SHARE = 4, 1 / 5


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """A run of the whole tree takes a fixed sample of each test's cases. The rest are thorough."""
    if config.args_source == pytest.Config.ArgsSource.ARGS:
        return
    tests = defaultdict(list)
    for item in items:
        if not any(map(item.get_closest_marker, ("slow", "thorough", "gpu", "packaging"))):
            tests[item.path, item.originalname].append(item)
    for cases in tests.values():
        count = min(max(FEWEST_CASES, int(SAMPLED_SHARE * len(cases))), len(cases))
        for item in random.Random(0).sample(cases, len(cases) - count):
            item.add_marker(pytest.mark.thorough)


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


@pytest.fixture(autouse=True)
def repeatable_values(request):
    """A generator that tests share gives each the same values, whichever ran before it."""
    for module in (request.module, sys.modules.get("written_models")):
        if generator := getattr(module, "GENERATOR", None):
            generator.bit_generator.state = np.random.PCG64(1).state


@pytest.fixture(params=["cpu", "reference"])
def device(request):
    return request.param


@pytest.fixture
def set_threads():
    before = thread_count()
    yield nc.set_num_threads
    nc.set_num_threads(before)
