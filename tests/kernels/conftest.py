import functools

import pytest

from hvd_compress.kernels import Native, instruction_sets

from .remote import RemoteLibrary

BUILDS = [
    *(f"{build}-{isa}" for build in ("installed", "sanitized") for isa in instruction_sets()),
    "arm-neon",
]


@pytest.fixture(scope="session")
def remote(tmp_path_factory):
    started = []

    @functools.cache
    def start(build):
        started.append(RemoteLibrary(build, tmp_path_factory.mktemp(build)))
        return started[-1]

    yield start
    for library in started:
        library.close()


@pytest.fixture(
    params=[  # All but the installed library must be compiled first.
        pytest.param(build, marks=() if build.startswith("installed") else pytest.mark.slow)
        for build in BUILDS
    ]
)
def kernels(request, remote):
    """Each build of the C library with each of its instruction sets, on three threads."""
    build, isa = request.param.split("-")
    return Native(3, isa) if build == "installed" else remote(build).kernels(isa, 3)
