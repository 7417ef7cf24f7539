"""nginx, the only listener that the network sees.

The SuperLink serves sites and operators on one port. So it stays on loopback, and nginx passes on
the sites' routes alone.
"""

import os
import shutil
import socket
import sysconfig
from base64 import b64encode
from collections.abc import Iterable
from pathlib import Path

from fedshift.deployment.bundle import Address
from fedshift.deployment.processes import LOOPBACK
from fedshift.errors import InputError
from fedshift.support.files import write_atomically
from fedshift_server.deployment import keys

PID_FILE = "nginx.pid"
KEYS_FILE = "enrolled.map"
STOCK = (
    "A stock flower-supernode cannot join a fedshift server: it would run any code that it is "
    "sent, and keeps none of a site's terms. Start the site with `fedshift client start`."
)
FLEET_ROUTES = (
    "activate-node", "deactivate-node", "send-node-heartbeat", "get-run",
    "pull-messages", "push-messages", "pull-object", "push-object", "confirm-message-received",
)  # fmt: skip

# An exact match with a fixed target: no part of the caller's path reaches the SuperLink.
ROUTE = """
        location = /v1/fleet/{0} {{
            if ($request_method != POST) {{ return 403; }}
            proxy_pass https://superlink/v1/fleet/{0};
        }}"""

# Paths are relative to the work folder, so no user's text enters the file.
CONFIG = """\
# Rewritten by every `fedshift server start`.
daemon off;
pid {pid_file};
error_log stderr error;
worker_rlimit_nofile 8192;
events {{ worker_connections 8192; }}

http {{
    access_log off;
    server_tokens off;
    client_body_temp_path temp;
    proxy_temp_path temp;
    fastcgi_temp_path temp;
    scgi_temp_path temp;
    uwsgi_temp_path temp;

    # A stranger is a caller that names no enrolled key. Limits pass over an empty name.
    map_hash_bucket_size 2048;
    map_hash_max_size 16384;
    map $http_flwr_public_key $stranger {{
        default $binary_remote_addr;
        include {keys_file};
    }}
    limit_req_zone $stranger zone=requests:10m rate=2r/s;
    limit_conn_zone $stranger zone=connections:10m;

    upstream superlink {{
        server {loopback}:{link_port};
        keepalive 32;
        keepalive_timeout 30s;  # the SuperLink hangs up after 60
    }}

    server {{
        listen {listen};
        ssl_certificate ../tls/{certificate};
        ssl_certificate_key ../tls/{key};
        ssl_protocols TLSv1.3;

        limit_req zone=requests burst=20 nodelay;
        limit_req_status 429;
        limit_req_log_level info;  # or a stranger could fill the disk
        limit_conn connections 10;
        limit_conn_status 429;
        limit_conn_log_level info;
        client_header_timeout 10s;

        client_max_body_size 16m;  # sites send what is larger in chunks of 5 MB
        proxy_request_buffering off;
        proxy_buffering off;
        proxy_http_version 1.1;
        proxy_set_header Connection "";
        proxy_ssl_verify on;
        proxy_ssl_name localhost;
        proxy_ssl_trusted_certificate ../tls/{authority};
{routes}
        location / {{ return 403; }}
    }}
}}
"""


def prepare(work: Path, address: Address, link_port: int) -> list[str | Path]:
    """Write nginx's configuration, and return the command that starts it."""
    # Debian puts nginx in /usr/sbin, which is not on an ordinary user's PATH.
    folders = sysconfig.get_path("scripts"), *os.get_exec_path(), "/usr/sbin"
    if not (nginx := shutil.which("nginx", path=os.pathsep.join(folders))):
        raise InputError(
            "The server needs nginx, to keep Flower's control routes off the network. "
            "Install it (on Debian or Ubuntu: apt install nginx), or use the Docker image."
        )
    config = CONFIG.format(
        pid_file=PID_FILE,
        keys_file=KEYS_FILE,
        loopback=LOOPBACK,
        link_port=link_port,
        listen=_listen(address),
        certificate=keys.CERTIFICATE,
        key=keys.CERTIFICATE_KEY,
        authority=keys.AUTHORITY,
        routes="".join(map(ROUTE.format, FLEET_ROUTES)),
    )
    write_atomically(work / "nginx.conf", config)
    (work / PID_FILE).unlink(missing_ok=True)
    return [nginx, "-p", work, "-c", work / "nginx.conf"]


def exempt(work: Path, public_keys: Iterable[str]) -> None:
    """Spare these keys the strangers' limits, from nginx's next start or reload."""
    lines = (f'"{b64encode(key.encode()).decode()}" "";\n' for key in public_keys)
    write_atomically(work / KEYS_FILE, "".join(lines))


def _listen(address: Address) -> str:
    """Every interface, unless the address is this host's own loopback. The port must be free."""
    if address.host == "localhost":
        host = LOOPBACK
    elif address.ip and address.ip.is_loopback:
        host = address.host
    else:
        host = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
    both = host == "::"
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, address.port), family=family, dualstack_ipv6=both).close()
    except OSError as error:
        raise InputError(
            f"Cannot listen on port {address.port}: {os.strerror(error.errno or 0)}. Free the "
            "port, or change the address in server.toml and in the bundles."
        ) from None
    return f"{Address(host, address.port)} ssl{' ipv6only=off' if both else ''}"
