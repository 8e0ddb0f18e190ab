"""Object stores, through a mock of the file system that `etils.epath` would ask."""

import re

import pytest
from etils.epath import backend
from fsspec.implementations.local import LocalFileSystem

from jkv.errors import ModelError
from jkv.models.checkpoints.checkpoint import Checkpoint
from jkv.models.checkpoints.loading import read_params
from jkv.models.checkpoints.saving import save_checkpoint
from jkv.models.checkpoints.storage import storage_errors
from tests import tiny


class HttpError(Exception):
    """Like gcsfs's and botocore's errors, this is no OSError."""


class Store:
    """Maps each URL to a local path, until `error` is set."""

    def __init__(self, root):
        self.root, self.error = root, None

    def __getattr__(self, method):
        def call(url, *args, **kwargs):
            if self.error:
                raise self.error
            return getattr(LocalFileSystem(), method)(re.sub(r"\w+:/", str(self.root), url), *args, **kwargs)

        return call


@pytest.fixture
def store(tmp_path, monkeypatch):
    tiny.write_model(tmp_path / "bucket/model")
    store = Store(tmp_path)
    monkeypatch.setattr("etils.epath.gpath._is_tf_installed", lambda: False)
    monkeypatch.setattr(type(backend.fsspec_backend), "fs", lambda self, path: store)
    return store


@pytest.mark.parametrize(
    ("scheme", "cure"), [("gs", "gcloud auth"), ("s3", "aws configure"), ("az", "AZURE_STORAGE")]
)
def test_a_refusal_at_any_point_gives_the_stores_words_and_the_cure(store, scheme, cure):
    url = f"{scheme}://bucket/model"
    checkpoint = Checkpoint.open(url)
    params = {spec.name: array for spec, array in read_params(checkpoint)}
    half_read = read_params(checkpoint)
    next(half_read)
    with pytest.raises(ModelError, match=f"does not exist.*{cure}"):
        Checkpoint.open(f"{url}-2")

    store.error = HttpError("Anonymous caller has no access, 401")
    for use in (
        lambda: Checkpoint.open(url),
        lambda: list(half_read),
        checkpoint.fingerprint,
        lambda: save_checkpoint(f"{url}-2", checkpoint.config, params),
    ):
        with pytest.raises(ModelError, match=f"{url}.*Anonymous caller has no access, 401.*{cure}"):
            use()


def test_a_missing_driver_is_named(store):
    store.error = ImportError("Install s3fs to access S3")
    with pytest.raises(ModelError, match="pip install s3fs"):
        Checkpoint.open("s3://bucket/model")


def test_a_bug_beside_a_local_folder_is_not_called_a_storage_error(tmp_path):
    with pytest.raises(KeyError), storage_errors(tmp_path):
        raise KeyError("loss")
