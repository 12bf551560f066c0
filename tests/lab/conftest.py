from contextlib import ExitStack

import pytest
from lab_process import Lab


@pytest.fixture(scope="module")
def lab(program):
    with ExitStack() as stack:
        lab = Lab(stack, program, "--no-browser")
        yield lab
        lab.process.terminate()
        assert "Traceback" not in lab.process.communicate()[1]
