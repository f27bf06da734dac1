"""The cases_*.py files run on every rank of one `horovodrun`, which tests/launches starts."""

import os

import pytest

from .world import RANK, ROUTES, SIZE, hvd


def pytest_configure(config):
    config.addinivalue_line("markers", "ranks(*sizes): the job sizes of a case; 2 if unmarked")
    config.addinivalue_line("markers", "routes(*names): the only routes that a case applies to")


def pytest_generate_tests(metafunc):
    if "route" in metafunc.fixturenames:
        mark = metafunc.definition.get_closest_marker("routes")
        wanted = os.environ.get("CASES_ROUTES", "").split() or ROUTES
        names = [name for name in wanted if not mark or name in mark.args]
        metafunc.parametrize("route", [ROUTES[name] for name in names], ids=names)


def pytest_collection_modifyitems(items):
    def applies(item):
        mark = item.get_closest_marker("ranks")
        has_route = "route" not in item.fixturenames or callable(item.callspec.params["route"])
        return has_route and SIZE in (mark.args if mark else (2,))

    items[:] = filter(applies, items)


@pytest.fixture(scope="session")
def pair():
    """This rank's process set, of ranks 0 and 2 or 1 and 3."""
    return [hvd.add_process_set(ranks) for ranks in ([0, 2], [1, 3])][RANK % 2]


def pytest_sessionfinish(exitstatus):
    """The first rank to exit shuts Horovod down for all, so a rank that passed awaits the rest."""
    if exitstatus == pytest.ExitCode.OK:
        hvd.allgather_object(None, name="all_cases_passed")
