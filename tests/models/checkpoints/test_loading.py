import hashlib
import json
import os
import pickle
import shutil
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jkv.errors import ModelError
from jkv.models.checkpoints.checkpoint import Checkpoint
from jkv.models.checkpoints.loading import read_params
from jkv.models.checkpoints.saving import save_checkpoint
from jkv.models.decoder import param_specs
from jkv.models.families import FAMILIES, config_from_dict
from tests import tiny


@pytest.fixture
def folder(tmp_path):
    return tiny.write_model(tmp_path / "model")


def params_of(folder):
    return {spec.name: array for spec, array in read_params(Checkpoint.open(folder))}


def rewrite(folder, change):
    file = folder / "model.safetensors"
    save_file(change(load_file(file)), file)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kv_heads", [1, 2, 4])
def test_saved_shards_load_back(tmp_path, family, kv_heads):
    config = config_from_dict(tiny.config_dict(family))
    if not (config.recurrent or config.attention[0].latent):
        config = config.with_kv_heads(kv_heads)
    params = tiny.lively_params(config)
    save_checkpoint(tmp_path, config, params, shard_bytes=100_000)
    checkpoint = Checkpoint.open(tmp_path)
    assert checkpoint.config == config
    assert len(checkpoint.files) > 2
    np.testing.assert_equal(params_of(tmp_path), params)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_each_parameter_is_read_once_in_its_stored_dtype(tmp_path, dtype):
    config = config_from_dict(tiny.config_dict("gpt2"))
    params = tiny.lively_params(config)
    save_checkpoint(tmp_path, config, params, dtype=dtype)
    placed = list(read_params(Checkpoint.open(tmp_path)))
    assert sorted((spec for spec, _ in placed), key=param_specs(config).index) == param_specs(config)
    for spec, array in placed:
        assert array.dtype == dtype and array.flags.c_contiguous
        assert array.tobytes() == params[spec.name].astype(dtype).tobytes()


def test_loading_holds_one_tensor_at_a_time(tmp_path):
    checkpoint = Checkpoint.open(tiny.write_model(tmp_path, num_hidden_layers=12, intermediate_size=1024))
    tracemalloc.start()
    try:
        total = sum(array.nbytes for _, array in read_params(checkpoint))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < total / 5


def test_names_load_without_their_prefix(folder):
    before = params_of(folder)
    rewrite(folder, lambda tensors: {name.removeprefix("model."): array for name, array in tensors.items()})
    np.testing.assert_equal(params_of(folder), before)


def test_stored_buffers_are_skipped(folder):
    before = params_of(folder)
    rewrite(folder, lambda t: t | {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, np.uint8)})
    np.testing.assert_equal(params_of(folder), before)


def test_a_tied_table_may_be_stored_under_either_name_or_both(tmp_path):
    before = params_of(tiny.write_model(tmp_path, tie_word_embeddings=True))
    assert "head" not in before
    rewrite(tmp_path, lambda t: t | {"lm_head.weight": before["embed"]})
    np.testing.assert_equal(params_of(tmp_path), before)
    rewrite(tmp_path, lambda t: {name: array for name, array in t.items() if "embed" not in name})
    np.testing.assert_equal(params_of(tmp_path), before)
    rewrite(tmp_path, lambda t: t | {"model.embed_tokens.weight": before["embed"] + 1})
    with pytest.raises(ModelError, match=r"lm_head\.weight differs.*tie_word_embeddings"):
        params_of(tmp_path)


def test_fused_rows_are_read_group_by_group(tmp_path):
    shape = {"hidden_size": 24, "num_attention_heads": 12, "num_kv_heads": 3}
    tiny.write_model(tmp_path, "falcon", new_decoder_architecture=True, **shape)
    slot_of_row = np.repeat(np.arange(18, dtype=np.float32), 2 * 24).reshape(36, 24)
    rewrite(tmp_path, lambda t: t | {"transformer.h.0.self_attention.query_key_value.weight": slot_of_row})
    q, k, v = (params_of(tmp_path)[f"layers.0.{name}"][::2, 0].tolist() for name in "qkv")
    assert (q, k, v) == ([0, 1, 2, 3, 6, 7, 8, 9, 12, 13, 14, 15], [4, 10, 16], [5, 11, 17])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lm_head.weight": None}, "lacks tensor 'lm_head.weight'"),
        ({"model.layers.1.mlp.up_proj.weight": None}, "lacks tensor 'layers.1.mlp.up_proj.weight'"),
        ({"model.layers.0.self_attn.q_proj.bias": np.ones(64, np.float32)}, "unexpected.*q_proj.bias"),
        ({"model.norm.weight": np.ones(63, np.float32)}, r"model.norm.weight.*\[63\].*\[64\]"),
        ({"model.norm.weight": np.ones(64, np.int8)}, "model.norm.weight.*I8.*F32 or F16 or BF16"),
        ({"norm.weight": np.ones(64, np.float32)}, "norm.weight twice"),
    ],
)
def test_a_wrong_tensor_is_named_before_anything_is_placed(folder, changes, message):
    rewrite(folder, lambda t: {name: array for name, array in (t | changes).items() if array is not None})
    with pytest.raises(ModelError, match=message):
        next(read_params(Checkpoint.open(folder)))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "cut off.*download or copy it again"),
        (lambda data: data[:100], "cut off.*download or copy it again"),
        (lambda data: b"", "cut off"),
        (lambda data: data + b"x", "too long"),
        (lambda data: b"<html>Sign in</html>", "not a safetensors file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: data.replace(b'"data_offsets":[0,', b'"data_offsets":[4,'), "gap or an overlap"),
        (lambda data: data.replace(b'"shape"', b'"shope"'), "damaged entry"),
        (lambda data: data.replace(b'"F32"', b'"F16"'), "wrong number of bytes"),
    ],
)
def test_a_damaged_file_is_named(folder, damage, message):
    file = folder / "model.safetensors"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(ModelError, match=f"model.safetensors.*{message}"):
        params_of(folder)


def test_a_missing_shard_and_a_stray_index_are_named(tmp_path, folder):
    out = tmp_path / "sharded"
    save_checkpoint(out, Checkpoint.open(folder).config, params_of(folder), shard_bytes=100_000)
    shard = Checkpoint.open(out).files[1]
    shard.unlink()
    with pytest.raises(ModelError, match=f"lacks {shard.name}"):
        Checkpoint.open(out)
    (out / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../model/model.safetensors"}}')
    with pytest.raises(ModelError, match="files beside it"):
        Checkpoint.open(out)


def test_pickles_and_remote_code_never_run(tmp_path):
    ran = tmp_path / "ran"

    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(ran),)

    folder = tiny.write_model(tmp_path / "model", auto_map={"AutoConfig": "custom.Config"})
    (folder / "custom.py").write_text(f"import os; os.mkdir({str(ran)!r})")
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Payload()))
    values = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(values | {"auto_map": {"AutoConfig": "custom.Config"}}))
    assert params_of(folder)
    (folder / "model.safetensors").unlink()
    with pytest.raises(ModelError, match=r"only pickle weights.*safetensors.*save_pretrained"):
        Checkpoint.open(folder)
    assert not ran.exists()


def test_what_is_no_checkpoint_is_explained(tmp_path, folder):
    for model, message in [
        (tmp_path, "has no config.json"),
        (tmp_path / "absent", "does not exist"),
        ("", "does not exist"),
        (folder / "model.safetensors", "is a file"),
        ("ftp://host.invalid/model", "not a storage URL"),
    ]:
        with pytest.raises(ModelError, match=message):
            Checkpoint.open(model)
    (folder / "model.safetensors").rename(folder / "model.gguf")
    with pytest.raises(ModelError, match="GGUF"):
        Checkpoint.open(folder)
    assert Checkpoint.open(folder, weights=False).config.family == "llama"
    for text, message in [("{", "valid JSON"), ("[" * 100_000, "valid JSON"), ("[]", "JSON object")]:
        (folder / "config.json").write_text(text)
        with pytest.raises(ModelError, match=f"config.json.*{message}"):
            Checkpoint.open(folder, weights=False)


def test_storage_urls_are_written_and_read_through_epath(tmp_path, folder):
    source, url = Checkpoint.open(folder), f"file://{tmp_path}/bucket/model"
    save_checkpoint(url, source.config, params_of(folder), text_files=source.folder, shard_bytes=100_000)
    remote = Checkpoint.open(url)
    assert not any(isinstance(file, Path) for file in remote.files)
    assert (remote.folder / "tokenizer.json").read_bytes() == (folder / "tokenizer.json").read_bytes()
    assert not list(remote.folder.glob("*.safetensors"))
    np.testing.assert_equal(params_of(url), params_of(folder))
    assert remote.fingerprint() == Checkpoint.open(tmp_path / "bucket/model").fingerprint()


def test_the_fingerprint_follows_content_not_place(tmp_path, folder):
    first = Checkpoint.open(folder).fingerprint()
    assert Checkpoint.open(shutil.copytree(folder, tmp_path / "copy")).fingerprint() == first
    assert Checkpoint.open(tiny.write_model(tmp_path / "theta", rope_theta=5.0)).fingerprint() != first
    data = bytearray((folder / "model.safetensors").read_bytes())
    data[len(data) // 2] ^= 1
    (folder / "model.safetensors").write_bytes(data)
    assert Checkpoint.open(folder).fingerprint() != first


@pytest.mark.parametrize("xet", [False, True])
def test_a_hub_blob_is_known_by_its_name_until_it_is_written_to(tmp_path, folder, monkeypatch, xet):
    hashed = Checkpoint.open(folder).fingerprint()
    link = folder / "model.safetensors"
    blob = tmp_path / "blobs" / hashlib.sha256(link.read_bytes()).hexdigest()
    shared = tmp_path / "blobs/ab" / ("ab" * 32)
    shared.parent.mkdir(parents=True)
    link.rename(shared if xet else blob)
    if xet:
        blob.symlink_to(f"ab/{shared.name}")
    link.symlink_to(f"../blobs/{blob.name}")
    with monkeypatch.context() as patch:
        patch.setattr(
            "jkv.models.checkpoints.digests.opened", lambda file: pytest.fail("the weights were read")
        )
        assert Checkpoint.open(folder).fingerprint() == hashed
    blob.write_bytes(blob.read_bytes()[:-1] + b"x")
    os.utime(blob, ns=(0, link.lstat().st_mtime_ns + 10**9))
    assert Checkpoint.open(folder).fingerprint() != hashed


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"])
def test_part_of_an_adapter_is_refused_rather_than_left_out(folder, name):
    (folder / name).write_text("{}")
    for alone in (False, True):
        if alone:
            (folder / "config.json").unlink()
        for model in (folder, f"file://{folder}"):
            with pytest.raises(ModelError, match=rf"PEFT adapter \({name}\).*save_pretrained"):
                Checkpoint.open(model)


def test_saving_replaces_a_model_only_when_told_to(tmp_path, folder):
    config, params = Checkpoint.open(folder).config, params_of(folder)
    doubled = {name: 2 * array for name, array in params.items()}
    with pytest.raises(ModelError, match="already holds a model"):
        save_checkpoint(folder, config, doubled)
    with pytest.raises(ModelError, match=r"layers\.0\.k has shape \(32, 64\).*\(16, 64\)"):
        save_checkpoint(folder, config.with_kv_heads(1), doubled, overwrite=True)
    np.testing.assert_equal(params_of(folder), params)
    save_checkpoint(folder, config, doubled, text_files=folder, overwrite=True, shard_bytes=100_000)
    np.testing.assert_equal(params_of(folder), doubled)
    assert (folder / "tokenizer.json").exists()
