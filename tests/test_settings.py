import pytest

import jkv


def test_a_name_is_suggested_only_if_it_is_alike():
    with pytest.raises(jkv.InvalidRequest, match=r"nearest valid name is 'max_tokens'$"):
        jkv.SamplingParams(max_new_tokens=1)
    with pytest.raises(jkv.InvalidRequest) as refusal:
        jkv.SamplingParams(metadata=1, label=2)
    unknown, valid = str(refusal.value).split("; the valid names are ")
    assert unknown == "unknown setting 'metadata'; unknown setting 'label'"
    assert valid.split(", ") == list(jkv.SamplingParams.model_fields)


def test_a_field_named_self_is_unknown_like_any_other():
    with pytest.raises(jkv.InvalidRequest, match="unknown setting 'self'"):
        jkv.SamplingParams().replace(self=1)
