import os

from actors.rendezvous import open_store, serve_store


def test_a_member_keeps_its_store_when_the_servers_descriptor_goes_to_another_file(tmp_path):
    served, address = serve_store("127.0.0.1", 1)
    store = open_store(address, 1)
    with served, (tmp_path / "other").open("wb") as other:
        os.dup2(other.fileno(), served.fileno())
        store.set("key", "value")
        assert store.get("key") == b"value"
        del store
    assert (tmp_path / "other").read_bytes() == b""
