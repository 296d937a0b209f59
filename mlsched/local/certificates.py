"""TLS certificates that need no authority: whoever connects is told which one to expect."""

import datetime
import ipaddress
import os
import ssl
from collections.abc import Iterable
from pathlib import Path

from mlsched.errors import BadInput


def generate(hosts: Iterable[str] = ()) -> str:
    """A new key and a self-signed certificate for these names and addresses, as PEM."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    def entry(host: str) -> x509.GeneralName:
        try:
            return x509.IPAddress(ipaddress.ip_address(host))
        except ValueError:
            return x509.DNSName(host)

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=mlsched")
    years = (datetime.datetime(2020, 1, 1), datetime.datetime(9999, 12, 31))
    builder = x509.CertificateBuilder(
        name, name, key.public_key(), x509.random_serial_number(), *years
    ).add_extension(
        x509.SubjectAlternativeName(map(entry, sorted({"localhost", "127.0.0.1", *hosts} - {""}))),
        critical=False,
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return (private + builder.sign(key, hashes.SHA256()).public_bytes(pem)).decode()


def read(certificate: Path, key: Path | None) -> str:
    """Read and check a user's certificate and key, and return both as PEM."""
    try:
        pem = "\n".join(path.read_text() for path in (certificate, key) if path)
        server_context(pem)
    except (OSError, ValueError) as error:
        raise BadInput(f"cannot use the certificate {certificate} and its key: {error}") from None
    return pem


def public_part(pem: str) -> str:
    """The first certificate, without the key."""
    return pem[pem.index(ssl.PEM_HEADER) : pem.index(ssl.PEM_FOOTER)] + ssl.PEM_FOOTER + "\n"


def server_context(pem: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    # OpenSSL reads keys only from files, and this one is never on a disk.
    with open(os.memfd_create("tls"), "w") as file:
        file.write(pem)
        file.flush()
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password="")
    return context


def client_context(certificate: str) -> ssl.SSLContext:
    """Return a context that accepts only this certificate, under any host name."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.load_verify_locations(cadata=certificate)
    return context
