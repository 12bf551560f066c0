import django
import pytest
from django.conf import settings

from rig import Server


@pytest.fixture(scope="module")
def shared(program):
    if not settings.configured:
        settings.configure()
    django.setup()
    with Server(program) as server:
        yield server


@pytest.fixture
def server(shared):
    shared.call("FLUSHALL")
    return shared
