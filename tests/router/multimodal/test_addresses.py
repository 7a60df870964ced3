"""Pure functions: nothing here opens a socket."""

from ipaddress import ip_address

import pytest

from kvrelay.errors import SetupError
from kvrelay_router.multimodal.fetch.addresses import AllowedHosts, is_public

NOT_PUBLIC = """
    0.0.0.0 0.1.2.3 10.0.0.1 100.64.0.1 100.100.100.200 127.0.0.1 127.9.9.9 168.63.129.16
    169.254.169.254 172.16.0.1 192.0.0.192 192.0.2.1 192.88.99.1 192.168.1.1 198.18.0.1 224.0.0.1
    240.0.0.1 255.255.255.255 :: ::1 ::127.0.0.1 ::8.8.8.8 ::ffff:127.0.0.1 ::ffff:100.64.0.1
    ::ffff:0:10.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::8.8.8.8 2001::1 2001:db8::1 2002:7f00:1::
    fc00::1 fd00:ec2::254 fe80::1 fe80::1%eth0 fec0::1 ff0e::1
"""


def test_only_addresses_of_the_internet_are_public():
    assert [each for each in NOT_PUBLIC.split() if is_public(ip_address(each))] == []
    public = ["8.8.8.8", "172.32.0.1", "2606:4700::1111", "::ffff:8.8.8.8", "64:ff9b::8.8.8.8"]
    assert all(is_public(ip_address(each)) for each in public)


def test_an_address_in_an_odd_form_is_refused():
    for peer in ("2130706433", "0x7f.1", "0177.0.0.1", "127.1", "010.8.8.8", ""):
        assert not AllowedHosts([]).allows(peer, peer)


def test_the_list_opens_only_what_it_names():
    hosts = AllowedHosts(["Files.corp, *.store.corp", "10.1.0.0/16", "fd00::1"])
    for host, peer, is_allowed in [
        ("files.corp.", "10.9.9.9", True),
        ("a.store.corp", "10.9.9.9", True),
        ("myfiles.corp", "10.9.9.9", False),
        ("mystore.corp", "10.9.9.9", False),
        ("files.corp.example", "10.9.9.9", False),
        ("fe80::1%a.store.corp", "fe80::1%a.store.corp", False),
        ("other", "10.1.2.3", True),
        ("other", "::ffff:10.1.2.3", True),
        ("other", "fd00::1", True),
        ("other", "fd00::2", False),
        ("other", "8.8.8.8", True),
    ]:
        assert hosts.allows(host, peer) is is_allowed, (host, peer)


@pytest.mark.parametrize("entry", ["", "*", "http://files.corp", "files.corp:80", "10.0.0.300"])
def test_an_entry_that_could_match_nothing_stops_the_start(entry):
    with pytest.raises(SetupError, match="--allowed-media-hosts"):
        AllowedHosts([entry])
