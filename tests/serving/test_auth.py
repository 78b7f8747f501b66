"""The guard alone. tests/deploy/test_served.py tries it on every route of the real server."""

from types import SimpleNamespace

import pytest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Mount
from starlette.testclient import TestClient

from longcat_ascend.serving.auth import RequireKey


def status(method, path, flag_keys=None, **headers):
    app = Starlette(routes=[Mount("", Response())])
    app.state.args = SimpleNamespace(api_key=flag_keys)
    app.add_middleware(RequireKey)
    with TestClient(app) as client:
        return client.request(method, path, headers=headers).status_code


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "right")


@pytest.mark.parametrize(
    ("method", "path"),
    [("POST", "/a-future-route"), ("GET", "/health_generate"), ("POST", "/health"), ("OPTIONS", "/")],
)
def test_whatever_is_not_listed_needs_the_key(method, path):
    assert status(method, path) == status(method, path, authorization="Bearer wrong") == 401
    assert status(method, path, authorization="Bearer right") == 200


def test_anthropics_header_carries_the_key_too():
    assert status("POST", "/x", **{"x-api-key": "right"}) == 200
    assert status("POST", "/x", **{"x-api-key": "right"}, authorization="Bearer wrong") == 200
    assert status("POST", "/x", **{"x-api-key": "wrong"}, authorization="Bearer right") == 200
    assert status("POST", "/x", **{"x-api-key": "wrong"}) == status("POST", "/x", **{"x-api-key": ""}) == 401


def test_probes_metrics_and_preflights_need_none():
    preflight = {"origin": "http://app.test", "access-control-request-method": "POST"}
    assert status("GET", "/health") == status("GET", "/metrics") == status("OPTIONS", "/v1/x", **preflight) == 200


def test_the_flag_outranks_the_variable_as_in_vllm():
    assert status("POST", "/x", ["a", "b"], authorization="Bearer b") == 200
    assert status("POST", "/x", ["a", "b"], authorization="Bearer right") == 401


def test_with_no_key_set_nothing_is_guarded(monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY")
    assert status("POST", "/x") == 200
