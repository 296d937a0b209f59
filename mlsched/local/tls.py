"""TLS without setup: the home's self-signed certificate, and a proxy that serves with it.

The port hands each connection on to Redis's socket, since the Valkey that pip brings has no TLS.
"""

import asyncio
import hashlib
import resource
import socket
import ssl
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

from mlsched.local import certificates
from mlsched.local.home import Home, write_private

_BYTES_AT_ONCE = 256 * 1024


def certificate(home: Home) -> Path:
    """Return the PEM file with the certificate and its key, which is made on first use."""
    if not (path := home.path / "tls.pem").exists():
        write_private(path, certificates.generate([socket.gethostname()]))
    return path


def fingerprint(home: Home) -> str:
    public = certificates.public_part(certificate(home).read_text())
    return hashlib.sha256(ssl.PEM_cert_to_DER_cert(public)).hexdigest()


async def _copy(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while data := await source.read(_BYTES_AT_ONCE):
            sink.write(data)
            await sink.drain()
    sink.close()


async def _join(redis: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        # Without keepalive, a machine that has vanished would stay subscribed for ever.
        peer = writer.get_extra_info("socket")
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 300)
        replies, commands = await asyncio.open_unix_connection(redis)
        await asyncio.gather(_copy(reader, commands), _copy(replies, writer))
    writer.close()


async def _serve(pem: str, redis: str, host: str, port: str) -> None:
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(pem)
    server = await asyncio.start_server(
        partial(_join, redis), host, int(port), ssl=context, ssl_handshake_timeout=10, backlog=1024
    )
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(_serve(*sys.argv[1:]))
