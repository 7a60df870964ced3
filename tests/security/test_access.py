"""The rules that depend on where a service listens, tried without listening there."""

import contextvars

import pytest

from kvrelay.config.settings import AccessSettings, SecuritySettings
from kvrelay.errors import Unauthorized
from kvrelay.rpc import server as grpc_server
from kvrelay_router.entrypoints.auth import Access, Level
from tests.support.security import handing_over


def admits(access, level, key):
    try:
        contextvars.copy_context().run(access.admit, level, key)
    except Unauthorized:
        return False
    return True


@pytest.mark.parametrize(
    ("host", "users", "admin", "may_generate", "may_administer"),
    [
        ("127.0.0.1", None, None, {"", "user", "admin"}, {"", "user", "admin"}),
        ("0.0.0.0", None, None, {"", "user", "admin"}, set()),
        ("::1", ["user"], None, {"user"}, {"user"}),
        ("::", ["user"], None, {"user"}, set()),
        ("localhost", None, "admin", {"", "user", "admin"}, {"admin"}),
        ("0.0.0.0", ["user"], "admin", {"user", "admin"}, {"admin"}),
    ],
)
def test_who_may_do_what(host, users, admin, may_generate, may_administer):
    access = Access(host, AccessSettings(users, admin), SecuritySettings())
    expected = {Level.USER: may_generate, Level.METRICS: may_generate, Level.ADMIN: may_administer}
    for level, keys in expected.items():
        assert {key for key in ("", "user", "admin") if admits(access, level, key)} == keys


def test_a_method_added_later_is_an_admins():
    access = Access("127.0.0.1", AccessSettings(["user"], "admin"), SecuritySettings())
    with pytest.raises(Unauthorized, match="admin key"):
        access.admit_rpc("/kvrelay.v1.Inference/AddedLater", "user")


@pytest.mark.parametrize(
    ("host", "keys", "warning"),
    [("127.0.0.1", None, ""), ("0.0.0.0", None, "NO API KEY"), ("::", ["key"], "unencrypted")],
)
def test_an_exposed_router_warns(caplog, host, keys, warning):
    Access(host, AccessSettings(keys), SecuritySettings()).warn_if_exposed()
    assert [warning in line for line in caplog.messages] == [True] * bool(warning)


@pytest.mark.parametrize(
    ("host", "token", "warns"), [("::1", None, False), ("::", None, True), ("::", "token", False)]
)
def test_an_exposed_worker_warns(caplog, host, token, warns):
    with handing_over(SecuritySettings(token)):
        grpc_server.cluster_security(host)
    assert ("NO CLUSTER TOKEN" in caplog.text) == warns
