"""The gateway's API keys and TLS settings, and the secrecy of its keys."""

import logging

import pytest
from pdmesh.gateway.auth import GatewayAuth

from pdmesh.config.settings import GatewaySettings
from pdmesh.config.sources import parse_overrides, resolve, to_flags
from pdmesh.errors import Code, RequestError, StartupError


def test_with_only_a_client_key_the_admin_routes_are_closed():
    with pytest.raises(RequestError) as raised:
        GatewayAuth(GatewaySettings(api_key="k")).check_admin("Bearer k")
    assert raised.value.code is Code.FORBIDDEN


def test_an_admin_key_alone_leaves_the_api_open():
    auth = GatewayAuth(GatewaySettings(admin_api_key="k"))
    auth.check_client(None)
    with pytest.raises(RequestError, match="admin key"):
        auth.check_admin(None)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"api_key": "a,b", "admin_api_key": "b"}, "no key in common"),
        ({"tls_cert": __file__}, "--tls-cert also needs --tls-key"),
        ({"tls_cert": "missing", "tls_key": __file__}, "can't read --tls-cert missing"),
        ({"tls_cert": __file__, "tls_key": __file__}, "not a PEM certificate"),
    ],
)
def test_unsafe_or_unreadable_auth_settings_are_refused_at_start_up(settings, reason):
    with pytest.raises(StartupError, match=reason):
        GatewayAuth(GatewaySettings(**settings))


@pytest.mark.parametrize(("host", "warns"), [("127.0.0.1", False), ("0.0.0.0", True)])
def test_an_open_gateway_beyond_loopback_warns(caplog, host, warns):
    with caplog.at_level(logging.WARNING):
        GatewayAuth(GatewaySettings()).warn_if_exposed(host)
    assert ("PDMESH_API_KEY" in caplog.text) == warns


def test_a_secret_is_in_no_error_flag_or_repr():
    for mistake in (
        lambda: resolve(GatewaySettings, {"api_key": "hunter2,"}, {}),
        lambda: parse_overrides(["gateway.api_kye=hunter2"]),
    ):
        with pytest.raises(StartupError) as raised:
            mistake()
        assert "hunter2" not in str(raised.value)
    settings = GatewaySettings(api_key="hunter2", cluster_token="hunter2")
    assert "hunter2" not in f"{settings} {to_flags(settings)} {vars(GatewayAuth(settings))}"


def test_each_key_has_a_tenant_that_does_not_depend_on_the_order_of_the_keys():
    def tenants(api_key):
        auth = GatewayAuth(GatewaySettings(api_key=api_key))
        return [auth.check_client(f"Bearer {key}") for key in ("first", "second")]

    assert tenants("first,second") == tenants("second,first") == ["0", "1"]
    assert tenants(None) == ["", ""]


@pytest.mark.parametrize(
    ("host", "is_browser", "cause"),
    [("0.0.0.0", False, "beyond loopback"), ("127.0.0.1", True, "from a web page")],
)
def test_without_an_admin_key_only_local_programs_may_change_the_mesh(host, is_browser, cause):
    GatewayAuth(GatewaySettings()).check_operator(None)
    with pytest.raises(RequestError, match=cause):
        GatewayAuth(GatewaySettings(host=host)).check_operator(None, is_browser)
    with_key = GatewayAuth(GatewaySettings(host=host, admin_api_key="key"))
    with_key.check_operator("Bearer key", is_browser)
