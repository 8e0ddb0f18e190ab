import dataclasses

import pytest

from jkv.runtime import sizing


@pytest.fixture(scope="module")
def one_bucket():
    """Every bucket is a compile, so most tests pad each step to the largest."""
    layout = sizing.layout
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            sizing, "layout", lambda *args: dataclasses.replace(layout(*args), smallest_bucket=2**16)
        )
        yield
