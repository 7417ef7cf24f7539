"""The server's folder, bundles and child processes: all that needs no running federation."""

import re
import signal
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import psutil
import pytest
import yaml
from click.testing import CliRunner
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.x509.verification import PolicyBuilder, Store

from deployment import ROOT, wait_for
from fedshift.__main__ import main
from fedshift.deployment import processes
from fedshift.deployment.bundle import Address, Bundle
from fedshift.deployment.signing import authority_fingerprint
from fedshift.errors import InputError
from fedshift_server.deployment import gateway
from fedshift_server.deployment.folder import ServerFolder


@pytest.fixture
def fedshift(tmp_path, monkeypatch):
    """Runs a command in a folder that holds a server with the site `north`."""
    monkeypatch.chdir(tmp_path)
    for name in ("FLWR_HOME", "FLWR_LOG_LEVEL", "no_proxy"):
        monkeypatch.setenv(name, "INFO")
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def run(*args, status=0):
        result = CliRunner().invoke(main, args, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    run("server", "init", "--address", "fl.example.org")
    run("server", "enroll", "north")
    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" FL.Example.org ", "fl.example.org:9092"),
        ("192.0.2.7:443", "192.0.2.7:443"),
        ("[2001:db8::1]", "[2001:db8::1]:9092"),
    ],
)
def test_addresses(text, expected):
    assert str(Address.parse(text)) == expected


@pytest.mark.parametrize(
    "text", ["", "https://a.org", "a:0", "a:65536", "a b", "a;}", "::1", "[:::]"]
)
def test_what_is_not_an_address(text):
    with pytest.raises(InputError, match="HOST:PORT"):
        Address.parse(text)


def test_the_certificate_names_the_address_and_chains_to_the_bundle(fedshift):
    authority = x509.load_pem_x509_certificate(Bundle.read(Path("north.bundle")).authority.encode())
    leaf = x509.load_pem_x509_certificate(Path("fedshift-server/tls/server.crt").read_bytes())
    policy = PolicyBuilder().store(Store([authority]))
    verifier = policy.build_server_verifier(x509.DNSName("fl.example.org"))
    assert verifier.verify(leaf, []) == [leaf, authority]


def test_the_server_keeps_only_the_public_half_of_a_key(fedshift):
    bundle = Bundle.read(Path("north.bundle"))
    stored = ServerFolder(Path("fedshift-server")).registry().sites["north"]
    private = serialization.load_ssh_private_key(bundle.key.encode(), None)
    assert serialization.load_pem_public_key(stored.encode()) == private.public_key()
    files = [path for path in Path().rglob("*") if path.is_file()]
    secret = [path for path in files if b"PRIVATE KEY" in path.read_bytes()]
    assert {path.name for path in secret} == {"north.bundle", "authority.key", "server.key"}
    assert {path.stat().st_mode & 0o777 for path in secret} == {0o600}
    assert "PRIVATE" not in repr(bundle)


def test_a_site_enrols_with_a_key_that_never_leaves_it(fedshift):
    fingerprint = fedshift("client", "keygen", "south").split()[-1]
    mailed = Path("south.pub").read_text()
    Path("south.pub").write_text(mailed, encoding="utf-8-sig", newline="\r\n")
    assert fingerprint in fedshift("server", "enroll", "south", "--public-key", "south.pub")
    assert f"south  {fingerprint}" in fedshift("server", "status")
    assert ServerFolder(Path("fedshift-server")).registry().sites["south"] == mailed
    assert "PRIVATE" not in Path("south.bundle").read_text()
    assert Path("south.key").stat().st_mode & 0o777 == 0o600

    fedshift("client", "keygen", "other")
    for command, cause in {
        "client keygen south": "south.key exists",
        "server enroll twin --public-key south.pub": "the key of south",
        "server enroll east --public-key other.key": "is a private key",
        "server enroll east --public-key south.bundle": "not a site's public key",
        "server enroll east --public-key absent.pub": "Cannot read the public key",
        "client start south.bundle --data absent": "absent",  # so the key was found
        "client start south.bundle --data . --key other.key": f"is for the key {fingerprint}",
        "client start south.bundle --data . --key south.pub": "not the .key file",
        "client start south.bundle --data . --key absent.key": "Name it with --key",
        "client start north.bundle --data . --key south.key": "that the coordinator made",
    }.items():
        assert cause in fedshift(*command.split(), status=2)


def test_renewing_replaces_the_servers_key_and_keeps_its_fingerprint(fedshift):
    key, status = Path("fedshift-server/tls/server.key"), fedshift("server", "status")
    before = key.read_bytes()
    assert "valid until" in fedshift("server", "renew")
    assert key.read_bytes() != before
    assert authority_fingerprint(Bundle.read(Path("north.bundle")).authority) in status
    assert fedshift("server", "status").splitlines()[1] == status.splitlines()[1]


@pytest.mark.parametrize("side", ["server", "client"])
def test_a_systemd_unit_gives_flags_that_its_command_takes(side):
    unit = (ROOT / side / f"fedshift-{side}.service").read_text().replace("\\\n", "")
    (line,) = (line for line in unit.splitlines() if line.startswith("ExecStart="))
    _, group, name, *flags = line.split()
    command = main.get_command(None, group).commands[name]
    assert str(command.make_context(name, flags).params["path"]).startswith("/var/lib/")


def test_a_sites_unit_can_write_its_caches():
    lines = (ROOT / "client/fedshift-client.service").read_text().splitlines()
    unit = dict(line.split("=", 1) for line in lines if "=" in line)
    assert unit["Environment"] == f"HOME=/var/cache/{unit['CacheDirectory']}"


def test_a_revoked_name_can_be_enrolled_with_a_new_key(fedshift):
    fedshift("server", "revoke", "north")
    assert "0 enrolled" in fedshift("server", "status")
    fedshift("server", "enroll", "north", "--out", "second.bundle")
    assert Bundle.read(Path("second.bundle")).key != Bundle.read(Path("north.bundle")).key


def test_a_name_stays_text(fedshift):
    name = '../[red]"St. Mary\'s" $(x)'
    fedshift("server", "enroll", name)
    (bundle,) = set(Path().glob("*.bundle")) - {Path("north.bundle")}
    assert Bundle.read(bundle).name == name
    assert f"offline     {name}" in fedshift("server", "status")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("server init", "already in use"),
        ("server init --dir new --address 0.0.0.0", "cannot dial"),
        ("server enroll NORTH", "revoke it first"),
        ("server enroll south --out north.bundle", "north.bundle exists"),
        ("server enroll " + "x" * 51, "1 to 50"),
        ("server enroll south --dir elsewhere", "fedshift server init"),
        ("server revoke nroth", "Did you mean north?"),
        ("server run", "fedshift server start"),
        ("server run --quorum 2", "quorum cannot be 2"),
        ("server run --resume fedshift-server", "not a run folder"),
        ("server deliver fedshift-server", "not a finished run"),
        ("client status north.bundle", "No site has been started in fedshift-north"),
        ("client start absent.bundle --data .", "Cannot read the bundle"),
        ("client start fedshift-server/server.toml --data .", "not a bundle"),
        ("client start north.bundle --data absent", "absent"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(fedshift, command, cause):
    def contents():
        return {p: p.read_bytes() for p in Path().rglob("*") if p.is_file() and p.stat().st_size}

    before = contents()
    assert cause in fedshift(*command.split(), status=2)
    assert contents() == before


@pytest.mark.parametrize("field", ["key", "authority"])
def test_a_damaged_bundle_is_named_but_not_quoted(fedshift, field):
    bundle = Bundle.read(Path("north.bundle"))
    lines = getattr(bundle, field).splitlines(keepends=True)
    bundle.model_copy(update={field: "".join(lines[:2] + lines[3:])}).write(Path("north.bundle"))
    output = fedshift("client", "start", "north.bundle", "--data", ".", status=2)
    assert "is damaged" in output
    assert lines[1].strip() not in output


def test_a_bundle_of_the_first_format_opens_as_one_of_today(fedshift):
    text = Path("north.bundle").read_text()
    assert tomllib.loads(text).keys() == {"format", "name", "address", "authority", "key"}
    Path("old.bundle").write_text(text.replace("format = 2", "format = 1"))
    assert Path("old.bundle").read_text() != text
    assert Bundle.read(Path("old.bundle")) == Bundle.read(Path("north.bundle"))


def test_a_bundle_survives_a_windows_editor(fedshift):
    text = Path("north.bundle").read_text()
    Path("mailed.bundle").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert Bundle.read(Path("mailed.bundle")) == Bundle.read(Path("north.bundle"))


@pytest.mark.parametrize(
    ("file", "command"),
    [
        ("fedshift-server/server.toml", "server status"),
        ("north.bundle", "client start north.bundle --data ."),
    ],
)
def test_a_later_format_is_refused(fedshift, file, command):
    text = Path(file).read_text()
    Path(file).write_text(text.replace(f"format = {tomllib.loads(text)['format']}", "format = 999"))
    assert "Upgrade fedshift" in fedshift(*command.split(), status=2)


def test_missing_nginx_is_explained(tmp_path, monkeypatch):
    monkeypatch.setattr(gateway.shutil, "which", lambda *_, **__: None)
    with pytest.raises(InputError, match="apt install nginx"):
        gateway.prepare(tmp_path, Address("localhost", 9092), 1)


def test_a_busy_port_is_explained(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = Address("localhost", taken.getsockname()[1])
        with pytest.raises(InputError, match="Cannot listen on port"):
            gateway.prepare(tmp_path, address, 1)


def test_children_end_when_their_parent_is_killed_outright():
    script = (
        "from fedshift.deployment.processes import child\n"
        "with child(['sh', '-c', 'sleep 999 & echo $!; wait']) as process: process.wait()"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        grandchild = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    wait_for(lambda: not grandchild.is_running() or grandchild.status() == "zombie")


def test_a_child_that_ignores_sigterm_is_killed(monkeypatch, tmp_path):
    monkeypatch.setattr(processes, "GRACE_SECONDS", 0.2)
    ready = tmp_path / "ready"
    with processes.child(["sh", "-c", 'trap "" TERM; touch "$0"; sleep 999', ready]) as process:
        wait_for(ready.exists)
    assert process.wait() == -signal.SIGKILL


def test_the_compose_example_gives_flags_that_its_commands_take():
    services = yaml.safe_load((ROOT / "docker" / "compose.yaml").read_text())["services"]
    script = services.pop("setup")["command"][0].replace("\\\n", "")
    lines = re.findall(r"fedshift ((?:server|client) .*)", script)
    lines += [service["command"] for service in services.values()]
    assert len(lines) == 8
    for group, name, *flags in map(str.split, lines):
        main.get_command(None, group).commands[name].make_context(name, flags)


def test_in_the_compose_example_a_site_sees_only_its_own_volume():
    services = yaml.safe_load((ROOT / "docker" / "compose.yaml").read_text())["services"]
    sites = {name: service for name, service in services.items() if name.startswith("site")}
    assert len(sites) == 3
    for name, service in sites.items():
        assert service["volumes"] == [f"{name}:/site"]
        assert "network_mode" not in service
