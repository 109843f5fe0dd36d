"""Fixtures for tests on a real control plane, and the order in which test files run.

A test asks for `bare`, `stock` or `ours`, and gets a `Plane` that the tests of its module share. Each
test has a new namespace, and the objects that it adds are deleted afterwards. For another mix of
programs, a module defines a `module_plane` fixture with `start_plane`, and its tests ask for `plane`.
"""

import gc
import os
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

from everynode.runtime.garbage_collector import tune_collector
from everynode.sandbox.cluster import in_place_of_stock
from everynode.sandbox.control_plane import WORKLOAD_CONTROLLERS
from tests.support.plane import Plane

tune_collector()
settings.register_profile(
    "repeatable", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("repeatable")

# `make test-autoscalers` and `make test-node` name these folders, and nothing else collects them.
collect_ignore = ["autoscalers", "node"]

# Workers take whole files in this order. The long ones go first, so that short ones fill the last minute.
_RUN_ORDER = (
    "tests/live/controllers/guard/test_races.py",
    "tests/live/controllers/guard/",
    "tests/live/autoscalers/",
    "tests/live/runtime/test_faults.py",
    "tests/live/controllers/",
    "tests/live/",
    "tests/simulation/",
    "tests/",
)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Sort the tests by `_RUN_ORDER`. Those of one file stay in their order."""
    items.sort(key=lambda item: [item.nodeid.startswith(start) for start in _RUN_ORDER], reverse=True)


def pytest_collection_finish():
    """Keep the garbage collector from walking the collected tests again and again."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _no_outside_cluster(tmp_path_factory):
    """Keep every test, and every command that one runs, away from the developer's own cluster."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KUBECONFIG", str(tmp_path_factory.mktemp("kube") / "absent"))
        for name in list(os.environ):
            if name.startswith(("KUBERNETES_SERVICE_", "HELM_")):
                patch.delenv(name)
        yield


@pytest.fixture(scope="module")
def start_plane():
    """Return a function that starts a `Plane` with the given arguments, until the end of the module."""
    with ExitStack() as planes:
        yield lambda **options: planes.enter_context(Plane(**options))


@pytest.fixture(scope="module")
def module_bare(start_plane):
    """A plane with kubelets and the core controllers, but no workload controllers and no scheduler."""
    return start_plane()


@pytest.fixture(scope="module")
def module_stock(start_plane):
    """A plane with the stock workload controllers and scheduler, at their default rate limits."""
    return start_plane(stock=WORKLOAD_CONTROLLERS, scheduler=True)


@pytest.fixture(scope="module")
def module_ours(start_plane):
    """A plane with everynode in place of the stock workload controllers and scheduler."""
    plane = start_plane()
    plane.everynode(*in_place_of_stock())
    return plane


@pytest.fixture
def bare(module_bare):
    with module_bare.one_test() as plane:
        yield plane


@pytest.fixture
def stock(module_stock):
    with module_stock.one_test() as plane:
        yield plane


@pytest.fixture
def ours(module_ours):
    with module_ours.one_test() as plane:
        yield plane


@pytest.fixture
def plane(module_plane):
    with module_plane.one_test() as plane:
        yield plane


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Show what everynode and the kubelets logged beside a failure."""
    report = yield
    if report.failed:
        planes = {value for value in getattr(item, "funcargs", {}).values() if isinstance(value, Plane)}
        for plane in planes:
            report.sections += [(name, text) for name, text in plane.log_tails().items() if text]
    return report
