import jax
import pytest


@pytest.fixture(scope="module")
def quick_compiles():
    """These programs run for microseconds, so optimizing them would be most of the tests' time."""
    name = "jax_disable_most_optimizations"
    before = jax.config.read(name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(name.upper(), "1")
        jax.config.update(name, True)
        yield
        jax.config.update(name, before)
