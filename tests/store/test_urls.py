import pytest

from mlsched.errors import BadInput
from mlsched.model import urls
from mlsched.model.urls import Server, Target
from mlsched.store.connection import Connection


@pytest.mark.parametrize(
    ("url", "server"),
    [
        ("redis://head", Server(("head", 6379))),
        ("redis://ann:p%40ss@Head:6380/2", Server(("head", 6380), "ann", "p@ss", 2)),
        ("redis://:p@ss@[::1]:6380/?db=3", Server(("::1", 6380), None, "p@ss", 3)),
        ("unix://:pass@/run/a%20b.sock?db=1", Server("/run/a b.sock", None, "pass", 1)),
        ("rediss://head", Server(("head", 6379), tls={})),
        ("rediss://head?ssl_ca_certs=/ca", Server(("head", 6379), tls={"ssl_ca_certs": "/ca"})),
    ],
)
def test_each_form_is_read(url, server):
    assert urls.parse(url) == Target(server)


def test_sentinels_have_a_credential_of_their_own():
    server, sentinels = urls.parse("sentinel://ann:one@a,b:1/lab/2?sentinel_password=two")
    assert server == Server("lab", "ann", "one", 2)
    assert sentinels == (Server(("a", 26379), None, "two"), Server(("b", 1), None, "two"))


def test_any_password_survives_and_none_is_shown():
    url = urls.with_credentials("redis://old:old@head:1", "ann", "a:@/?%# é")
    assert urls.credentials(url) == ("ann", "a:@/?%# é")
    assert urls.public_url(url + "?sentinel_password=x") == "redis://head:1"


@pytest.mark.parametrize(
    ("place", "cause"),
    [
        ("http://:secret@head", "expected redis://"),
        ("redis://:secret@head:99999", "expected redis://"),
        ("redis://:secret@head/one", "expected redis://"),
        ("sentinel://:secret@head", "expected redis://"),
        ("redis://head?password=secret", "unknown option"),
        ("redis://:secret@head?ssl_ca_certs=/ca", "unknown option"),
    ],
)
def test_a_malformed_one_is_refused_without_its_secret(place, cause):
    with pytest.raises(BadInput, match=cause) as refusal:
        Connection(place)
    assert "secret" not in str(refusal.value)


def test_certificates_are_checked_unless_the_url_says_otherwise():
    assert urls.tls_checks({}) == (True, True)
    assert urls.tls_checks({"ssl_check_hostname": "false"}) == (True, False)
    assert urls.tls_checks({"ssl_cert_reqs": "none"}) == (False, False)
