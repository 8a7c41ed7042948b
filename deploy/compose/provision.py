"""Generates the secrets, certificates and settings of compose.yaml, and gives each service only its own.

They are generated once, into the `setup` volume. A later run only fills a service's volume that lacks its share.
"""

import json
import os
import secrets
import shutil
import subprocess
import sys
from base64 import b64encode
from pathlib import Path

VOLUMES = Path("/volumes")
SHARES = VOLUMES / "setup" / "shares"

POSTGRES_USER, SYNAPSE_USER, APPSERVICE_USER, SIDECAR_USER = 999, 991, 10001, 10002
OWNERS = {
    **dict.fromkeys(("home-db", "partner-db", "ledger-db", "keys-db"), POSTGRES_USER),
    **dict.fromkeys(("home", "partner"), SYNAPSE_USER),
    **dict.fromkeys(("sotto-1", "sotto-2"), APPSERVICE_USER),
    **dict.fromkeys(("crypto-1", "crypto-2"), SIDECAR_USER),
}


def run(command: str, *arguments: str) -> None:
    """Says nothing of `arguments` on failure, since they may hold passwords."""
    result = subprocess.run([*command.split(), *arguments], capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{command} failed:\n{result.stderr}")


def database_url(service: str, name: str) -> str:
    password = secrets.token_hex()
    Path(service, "password").write_text(password)
    return f"postgres://{name}:{password}@{service}/{name}"


def certificate(stem: str, name: str, options: str) -> None:
    run(
        "openssl req -x509 -config /dev/null -days 3650 -noenc -newkey ec -pkeyopt ec_paramgen_curve:P-256"
        f" -keyout {stem}.key -out {stem}.crt -subj /CN={name} {options}"
    )


def sotto() -> None:
    run(
        "sotto init --dir sotto --homeserver http://home:8008 --server-name home.test"
        " --listen 0.0.0.0:29330 --url http://proxy:29330",
        *("--database-url", database_url("ledger-db", "ledger")),
        *("--key-store-url", database_url("keys-db", "keys")),
    )
    for name in "abcd":
        run(
            f"sotto agent add {name} http://agent:9999 --dir sotto"
            " --allow home.test --allow @partner:partner.test --allow-plain-http"
        )
    run("sotto certificates --dir sotto")
    run("sotto-crypto keygen --dir sotto")
    shutil.copy("sotto/registration.yaml", "home")
    for replica in (1, 2):
        shutil.copytree("sotto/app", f"sotto-{replica}/app")
        shutil.copytree("sotto/crypto", f"crypto-{replica}/crypto")


def synapse(service: str, registrations: list[str]) -> None:
    name = f"{service}.test"
    certificate(f"{service}/tls", name, f"-CA ca.crt -CAkey ca.key -addext subjectAltName=DNS:{name}")
    shutil.copy("ca.crt", service)
    unlimited = {"per_second": 10_000, "burst_count": 10_000}
    limits = ("rc_message", "rc_registration", "rc_room_creation", "rc_joins_per_room", "rc_key_requests")
    listener = {"type": "http", "bind_addresses": ["0.0.0.0"]}
    settings = {
        "server_name": name,
        "listeners": [
            {**listener, "port": 8008, "resources": [{"names": ["client", "media"]}]},
            {**listener, "port": 8448, "resources": [{"names": ["federation"]}], "tls": True},
        ],
        "database": {"name": "psycopg2", "args": {"dsn": database_url(f"{service}-db", "synapse")}},
        "app_service_config_files": registrations,
        "signing_key": f"ed25519 a_compose {b64encode(secrets.token_bytes(32)).decode().rstrip('=')}",
        "macaroon_secret_key": secrets.token_hex(),
        "media_store_path": "/data/media",
        "log_config": "/data/logging.json",
        "report_stats": False,
        "presence": {"enabled": False},
        "max_event_delay_duration": "1h",
        "tls_certificate_path": "/data/tls.crt",
        "tls_private_key_path": "/data/tls.key",
        "trusted_key_servers": [],
        "federation_custom_ca_list": ["/data/ca.crt"],
        "federation_domain_whitelist": ["home.test", "partner.test"],
        # Docker picks its networks from these, which Synapse would otherwise refuse to call.
        "ip_range_whitelist": ["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16"],
        # A transaction that Synapse has given up on waits a minute or more, so it keeps trying instead.
        "federation": {
            "client_timeout": "5s",
            "max_long_retries": 600,
            "max_long_retry_delay": "1s",
            "max_short_retry_delay": "1s",
            "destination_min_retry_interval": "1s",
            "destination_retry_multiplier": 1,
        },
        # Fit only for a trial on loopback: anyone may register, and nothing is limited.
        "enable_registration": True,
        "enable_registration_without_verification": True,
        "bcrypt_rounds": 4,
        **dict.fromkeys(limits, unlimited),
        "rc_joins": dict.fromkeys(("local", "remote"), unlimited),
        "rc_login": dict.fromkeys(("address", "account"), unlimited),
        "rc_invites": dict.fromkeys(("per_room", "per_user", "per_issuer"), unlimited),
        "rc_federation": {"sleep_limit": 10_000, "reject_limit": 10_000, "concurrent": 100},
    }
    logging = {
        "version": 1,
        "handlers": {"console": {"class": "logging.StreamHandler"}},
        "root": {"level": "WARNING", "handlers": ["console"]},
        "disable_existing_loggers": False,
    }
    Path(service, "homeserver.yaml").write_text(json.dumps(settings, indent=2))
    Path(service, "logging.json").write_text(json.dumps(logging))


def generate() -> None:
    """Works aside and renames, so that an interrupted run hands nothing out."""
    draft = SHARES.with_name("draft")
    shutil.rmtree(draft, ignore_errors=True)
    for service in OWNERS:
        (draft / service).mkdir(parents=True)
    os.chdir(draft)
    sotto()
    certificate("ca", "federation", "-addext basicConstraints=critical,CA:TRUE -addext keyUsage=keyCertSign")
    synapse("home", ["/data/registration.yaml"])
    synapse("partner", [])
    Path("ca.key").unlink()
    draft.rename(SHARES)


def hand_out(service: str, owner: int) -> None:
    volume = VOLUMES / service
    done = volume / ".provisioned"
    if done.exists():
        return
    shutil.copytree(SHARES / service, volume, dirs_exist_ok=True)
    for path in (volume, *volume.rglob("*")):
        path.chmod(0o700 if path.is_dir() else 0o600)
        os.chown(path, owner, owner)
    done.touch()
    print(f"Provisioned {service}.")


if __name__ == "__main__":
    os.umask(0o077)
    if not SHARES.exists():
        generate()
    for service, owner in OWNERS.items():
        hand_out(service, owner)
