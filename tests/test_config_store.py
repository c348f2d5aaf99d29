"""The store of named, versioned settings."""

import json
from dataclasses import replace
from operator import itemgetter

import pytest

from densedisp_edge.config_store import ConfigStore
from densedisp_edge.errors import InputError


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    return ConfigStore("lens", "lenses", 2, "[a-z]+", "Use letters.", lambda name: f"Add {name}.")


def test_store_saves_lists_loads_and_removes(store):
    assert store.list_names() == []
    store.save("wide", {"focal_length": 4})
    store.save("tele", {"focal_length": 50})
    (store.directory / "not-a-name.json").write_text("{}")
    assert store.list_names() == ["tele", "wide"]
    assert json.loads(store.get_path("wide").read_text()) == {"version": 2, "focal_length": 4}
    assert store.load("tele", itemgetter("focal_length")) == 50
    store.remove("tele")
    assert store.list_names() == ["wide"]


def test_missing_entry_error_has_hint(store):
    with pytest.raises(InputError, match=r"No lens is named wide\. Add wide\."):
        store.load("wide", dict)
    with pytest.raises(InputError, match="No lens is named wide"):
        store.remove("wide")


def test_check_overwrite_rejects_existing_entry(store):
    store.check_overwrite("wide", False)
    store.save("wide", {})
    store.check_overwrite("wide", True)
    with pytest.raises(InputError, match="a lens named wide already"):
        store.check_overwrite("wide", False)


def test_invalid_name_is_rejected_and_redacted(store):
    with pytest.raises(InputError, match=r"'\.\./wide' cannot name a lens\. Use letters\."):
        store.save("../wide", {})
    with pytest.raises(InputError, match="'hidden' cannot name"):
        replace(store, redact=lambda _: "hidden").get_path("me:password")


@pytest.mark.parametrize(
    ("content", "expected"),
    [("{", "damaged"), ("[]", "damaged"), ('{"version": 1}', "damaged"), ('{"version": 3}', "later version")],
)
def test_load_rejects_unreadable_entry(store, content, expected):
    store.save("wide", {})
    store.get_path("wide").write_text(content)
    with pytest.raises(InputError, match=expected):
        store.load("wide", itemgetter("focal_length"))


def test_private_store_hides_content(store):
    store = replace(store, is_private=True)
    store.save("wide", {"port": "password"})
    assert store.directory.stat().st_mode & 0o777 == 0o700
    with pytest.raises(InputError, match=r"is damaged\. Add the lens again"):
        store.load("wide", lambda settings: int(settings["port"]))
