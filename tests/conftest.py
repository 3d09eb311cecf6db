"""Options, the marks that are derived, and the models that a whole run shares."""

import contextlib
import gc
import os
import random

import pytest
from hypothesis import HealthCheck, settings

from .support import MockOracle, Oracle, load, load_plain, models, save_tiny_model, warm_start
from .support.backends import OPTIONS
from .support.gguf_writer import write_gguf
from .support.internals import overlapping

os.environ["VLLM_NO_USAGE_STATS"] = "1"
os.environ["VLLM_HOST_IP"] = "127.0.0.1"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


QUICK_BACKENDS = {"custom", "mock"}
QUICK_FOLDERS = {"calls", "grammars", "reduce", "smc", "transport"}
COSTLY_FIXTURES = {"engines", "prompted", "wheel"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        fixtures = set(item.fixturenames)
        backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
        if fixtures & {"lm", "device"}:
            item.add_marker(pytest.mark.contract)
        if backend in QUICK_BACKENDS if backend else item.path.parent.name in QUICK_FOLDERS:
            item.add_marker(pytest.mark.quick)
        # Tests that share an engine go to one worker, so that it starts once.
        if "shared" in fixtures and backend == "vllm":
            item.add_marker(pytest.mark.xdist_group("shared"))
        elif fixtures & COSTLY_FIXTURES:
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks through all that has been imported
    gc.set_threshold(700)  # back to Python's default, which tests/startup raises for the imports


@pytest.fixture
def rng(request):
    """Seeded by the test's name, so that no test finds another's contexts in a shared cache."""
    return random.Random(f"{request.node.path.name}::{request.node.name}")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp("tiny"))
    write_gguf(folder)
    return folder


@pytest.fixture(scope="session")
def tiny_oracle(tiny_model):
    return Oracle(load_plain(tiny_model))


@pytest.fixture(scope="session")
def shared(tiny_model):
    """`shared(backend)` is the run's one instance of the tiny model on that backend."""
    loaded = {}

    def get(backend):
        if backend not in loaded:
            loaded[backend] = load(tiny_model, backend, OPTIONS[backend])
        return loaded[backend]

    yield get
    for model in loaded.values():
        model.cleanup()


@pytest.fixture(params=list(OPTIONS))
def backend(request):
    return request.param


@pytest.fixture
def lm(shared, backend):
    return shared(backend)


@pytest.fixture
def no_guesses(lm, backend):
    """For exact counts of steps and tokens, to which vLLM adds its guesses on a GPU."""
    with overlapping(lm, False) if backend == "vllm" else contextlib.nullcontext():
        yield


@pytest.fixture
def oracle(lm, backend, tiny_oracle):
    return MockOracle(lm) if backend == "mock" else tiny_oracle


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where models and reductions run, e.g. cuda")
    parser.addoption("--all-families", action="store_true", help="of models on vLLM")


def pytest_configure(config):
    if (device := config.getoption("device")) != "cpu":
        OPTIONS["hf"]["hf_opts"] = {"device_map": device, "dtype": "float32"}
        models.DEVICE = device
    else:  # a process that has imported a GPU's build of vLLM may not be safe to fork
        warm_start.install()


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("device")
