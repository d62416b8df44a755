"""A certificate for mock servers on loopback."""

import ssl
import subprocess


def self_signed(folder):
    """A server's context, and its certificate, which is alone in a hashed folder of CAs."""
    key, certificate = folder / "key.pem", folder / "ca/certificate.pem"
    certificate.parent.mkdir()
    request = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=mock"
    request += f" -addext subjectAltName=IP:127.0.0.1 -keyout {key} -out {certificate}"
    subprocess.run(["openssl", *request.split()], check=True, capture_output=True)
    subprocess.run(["openssl", "rehash", certificate.parent], check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return context, certificate
