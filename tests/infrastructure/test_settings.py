import os
import re
from pathlib import Path

import pytest

from perdure.activities.redaction import scrub
from perdure.core.errors import ConfigurationError
from perdure.gateway.settings import GatewaySettings
from perdure.worker.settings import Settings
from perdure.worker.target import find_target

SOURCES = ("activities", "cli", "gateway", "sdk", "worker")
ROOT = Path(__file__).parents[2]


def test_an_argument_beats_a_variable_and_blank_means_unset(monkeypatch):
    monkeypatch.setenv("PERDURE_NAMESPACE", ' "billing"\r')
    monkeypatch.setenv("PERDURE_DRAIN_SECONDS", " ")
    monkeypatch.setenv("PERDURE_TRACE_CONTENT", "")
    assert Settings(namespace="ops").namespace == "ops"
    assert Settings(namespace="").namespace == Settings(namespace=None).namespace == "billing"
    assert (Settings().drain_seconds, Settings().trace_content) == (120, False)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("PERDURE_DRAIN_SECONDS", "soon"),
        ("PERDURE_DRAIN_SECONDS", "-1.5"),
        ("PERDURE_DRAIN_SECONDS", "nan"),
        ("PERDURE_TRACE_CONTENT", "perhaps"),
        ("PERDURE_METRICS_ADDRESS", "localhost:http"),
        ("PERDURE_ENCRYPTION_KEYS", "correct-horse-battery-staple"),
        ("PERDURE_ENCRYPTION_KEYS", f"a:{'1' * 64},a:{'2' * 64}"),
        ("PERDURE_ENCRYPTION_KEYS", ",,,"),
    ],
)
def test_a_wrong_value_names_its_variable_and_is_not_quoted(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ConfigurationError, match=name) as caught:
        Settings()
    assert value not in str(caught.value)


def test_an_unknown_argument_lists_the_settings():
    with pytest.raises(ConfigurationError, match=r"'adress'.*address"):
        Settings(adress="localhost:7233")


def test_keys_are_not_shown():
    assert "ab" * 32 not in repr(Settings(encryption_keys=["ab" * 32]))


def test_home_is_the_nearest_one_up_the_tree_else_a_new_one_here(monkeypatch, tmp_path):
    monkeypatch.delenv("PERDURE_HOME")
    deep = tmp_path / "project" / "src"
    deep.mkdir(parents=True)
    (tmp_path / ".perdure").mkdir()
    monkeypatch.chdir(deep)
    assert Settings().home == tmp_path / ".perdure"

    monkeypatch.setattr(os, "geteuid", lambda: 54321)  # The folder is now another user's.
    assert Settings().home == deep / ".perdure"


def test_a_home_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigurationError, match="PERDURE_HOME"):
        Settings(home=tmp_path / "file").folder("temporal")


@pytest.mark.parametrize(
    ("typed", "address", "local", "tls"),
    [
        ("localhost", "localhost:7233", True, False),
        (" http://127.0.0.1:7000/ ", "127.0.0.1:7000", True, False),
        ("[::1]:7233", "[::1]:7233", True, False),
        ("https://temporal.example", "temporal.example:443", False, True),
        ("localhost.example:7233", "localhost.example:7233", False, False),
        ("", "", True, False),
    ],
)
def test_addresses_work_as_people_type_them(monkeypatch, typed, address, local, tls):
    monkeypatch.setenv("TEMPORAL_ADDRESS", typed)
    target = find_target(Settings())
    assert (target.address, target.is_local, target.tls) == (address, local, tls)


def test_a_profile_gives_the_address_and_its_key_becomes_a_secret(monkeypatch, tmp_path):
    (tmp_path / "temporal.toml").write_text(
        '[profile.prod]\naddress = "a.b.tmprl.cloud:7233"\nnamespace = "a.b"\napi_key = "profile-key-123"\n'
    )
    monkeypatch.setenv("TEMPORAL_PROFILE", "prod")
    target = find_target(Settings())
    assert (target.address, target.namespace, target.tls) == ("a.b.tmprl.cloud:7233", "a.b", True)
    assert target.ui_url == "https://cloud.temporal.io"
    assert "profile-key-123" not in scrub("sent profile-key-123") + repr(target)
    assert find_target(Settings(namespace="other")).namespace == "other"


@pytest.mark.parametrize(
    ("name", "value", "named"),
    [
        ("TEMPORAL_PROFILE", "absent", "TEMPORAL_PROFILE"),
        ("TEMPORAL_API_KEY", "a-key-with-no-address", "TEMPORAL_ADDRESS"),
        ("TEMPORAL_ADDRESS", "localhost:99999", "HOST:PORT"),
        ("TEMPORAL_TLS_SERVER_CA_CERT_PATH", "absent.pem", r"absent\.pem"),
    ],
)
def test_wrong_temporal_settings_never_fall_back_to_the_embedded_server(monkeypatch, name, value, named):
    monkeypatch.setenv(name, value)
    with pytest.raises(ConfigurationError, match=named):
        find_target(Settings())


def test_a_broken_profile_file_is_not_quoted(tmp_path):
    (tmp_path / "temporal.toml").write_text('[profile.default]\napi_key = "unclosed-secret\n')
    with pytest.raises(ConfigurationError, match="TEMPORAL_CONFIG_FILE") as caught:
        find_target(Settings())
    assert "unclosed-secret" not in str(caught.value)


def test_every_setting_is_documented():
    page = (ROOT / "docs" / "settings.md").read_text()
    fields = [*Settings.model_fields, *(f"gateway_{name}" for name in GatewaySettings.model_fields)]
    sources = [path.read_text() for folder in SOURCES for path in (ROOT / folder).rglob("*.py")]
    read_directly = re.findall(r'"(PERDURE_[A-Z_]*[A-Z])"', "".join(sources))
    variables = {*(f"PERDURE_{name.upper()}" for name in fields), *read_directly}
    assert [name for name in variables if f"`{name}`" not in page] == []


@pytest.mark.parametrize("url", ["localhost:8233", "javascript:alert(1)", "https://me:hunter2@ui.test"])
def test_the_web_uis_address_is_a_plain_web_address(url):
    assert Settings(temporal_ui=" http://ui.test:8233/ ").temporal_ui == "http://ui.test:8233"
    with pytest.raises(ConfigurationError, match="PERDURE_TEMPORAL_UI") as caught:
        Settings(temporal_ui=url)
    assert "hunter2" not in str(caught.value)
