import grpc
import pytest

import jkv
from jkv.protocol import statuses


@pytest.mark.parametrize(
    "kind", [jkv.InvalidRequest, jkv.Overloaded, jkv.Unavailable, jkv.GenerationError, statuses.Aborted]
)
def test_errors_survive_the_wire(kind):
    sent = statuses.error_to_proto(kind("why"))
    [code] = (code for code in grpc.StatusCode if code.value[0] == sent.code)
    error = statuses.error_from_status(code, sent.message)
    assert (type(error), str(error), sent.retryable) == (kind, "why", kind.retryable)


def test_a_reset_stream_is_not_taken_for_a_failed_generation():
    assert statuses.error_from_status(
        grpc.StatusCode.INTERNAL, "Received RST_STREAM with error code 2"
    ).retryable


def test_an_oversized_message_is_not_retryable():
    error = statuses.error_from_status(
        grpc.StatusCode.RESOURCE_EXHAUSTED, "Received message larger than max (5 vs. 4)"
    )
    assert not error.retryable


@pytest.mark.parametrize(
    ("kind", "grpc_code", "http", "code", "openai_type"),
    [
        (jkv.InvalidRequest, "INVALID_ARGUMENT", 400, "invalid_request", "invalid_request_error"),
        (statuses.UnknownModel, "INVALID_ARGUMENT", 404, "model_not_found", "invalid_request_error"),
        (statuses.TooLarge, "INVALID_ARGUMENT", 413, "request_too_large", "invalid_request_error"),
        (statuses.Unauthenticated, "UNAUTHENTICATED", 401, "invalid_api_key", "invalid_request_error"),
        (statuses.Aborted, "CANCELLED", 499, "aborted", "invalid_request_error"),
        (jkv.Overloaded, "RESOURCE_EXHAUSTED", 429, "overloaded", "rate_limit_error"),
        (jkv.Unavailable, "UNAVAILABLE", 503, "unavailable", "server_error"),
        (jkv.GenerationError, "INTERNAL", 500, "internal_error", "server_error"),
        (jkv.ModelError, "INTERNAL", 500, "internal_error", "server_error"),
    ],
)
def test_each_error_has_its_documented_statuses(kind, grpc_code, http, code, openai_type):
    assert statuses.status_of(kind()) == (grpc.StatusCode[grpc_code], http, code)
    expected = {"message": "why", "type": openai_type, "param": None, "code": code}
    assert statuses.error_to_openai(kind("why")) == {"error": expected}
