"""Whom to trust when a camera's stream is encrypted."""

import socket
import ssl
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import certifi

from ottad.stream.images import BadMediaError
from ottad.stream.opening import Opening

_PORTS = {"https": 443, "rtsps": 322}


def tls_options(opening: Opening) -> dict[str, str]:
    """For FFmpeg. It gives no cause when it refuses a certificate, so we shake hands first to find one."""
    trusted = opening.certificate or ssl.get_default_verify_paths().cafile or certifi.where()
    options = {"tls_verify": "1", "ca_file": trusted}
    url = urlsplit(opening.uri)
    if url.scheme not in _PORTS:  # it may still be redirected
        return options
    try:
        address = url.hostname or "", url.port or _PORTS[url.scheme]
        if opening.certificate and (name := _pinned_name(address, trusted, opening.timeout_s)):
            return options | {"verifyhost": name}
        _shake_hands(address, ssl.create_default_context(cafile=trusted), opening.timeout_s).close()
    except ssl.SSLCertVerificationError as error:
        advice = "give its certificate, or its authority's, as the source's `certificate`"
        raise BadMediaError(f"its certificate is not trusted ({error.verify_message}); {advice}") from None
    except (OSError, ValueError):
        raise BadMediaError("no answer, or not an encrypted one") from None
    return options


def _pinned_name(address: tuple[str, int], trusted: str, timeout_s: float) -> str | None:
    """A camera's own certificate seldom has its address. If that very one is trusted, any name in it will do."""
    context = ssl.create_default_context(cafile=trusted)
    context.check_hostname = False
    with _shake_hands(address, context, timeout_s) as link:
        shown = ssl.DER_cert_to_PEM_cert(link.getpeercert(True) or b"")
        about: Any = link.getpeercert()
    if "".join(shown.split()) not in "".join(Path(trusted).read_text(errors="replace").split()):
        return None
    fields = [*about.get("subjectAltName", ()), *(field for part in about.get("subject", ()) for field in part)]
    return next((str(name) for kind, name in fields if kind in ("DNS", "IP Address", "commonName")), None)


def _shake_hands(address: tuple[str, int], context: ssl.SSLContext, timeout_s: float) -> ssl.SSLSocket:
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # cameras' certificates lack its extensions
    return context.wrap_socket(socket.create_connection(address, timeout_s), server_hostname=address[0])
