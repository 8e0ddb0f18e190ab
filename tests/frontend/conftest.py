import pytest

from tests.fake_core import write_tokenizer


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("tokenizer"))
