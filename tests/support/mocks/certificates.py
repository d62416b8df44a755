"""Certificates for servers on loopback."""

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


def _openssl(command):
    subprocess.run(["openssl", *command.split()], check=True, capture_output=True)


class Authority:
    """A private CA, which signs through an intermediate as real ones do."""

    NEW_KEY = "-nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256"

    def __init__(self, folder):
        self.root, self._issuer = folder / "root.pem", folder / "issuer.pem"
        request = f"req -x509 {self.NEW_KEY} -addext keyUsage=keyCertSign"
        _openssl(f"{request} -subj /CN=root -keyout {self.root}.key -out {self.root}")
        _openssl(
            f"{request} -subj /CN=issuer -keyout {self._issuer}.key -out {self._issuer}"
            f" -CA {self.root} -CAkey {self.root}.key"
        )

    def issue(self, certificate, key, name, days=2):
        """Writes a chain for 127.0.0.1, and its key. With -1 days it has expired."""
        _openssl(
            f"req {self.NEW_KEY} -subj /CN={name} -addext subjectAltName=IP:127.0.0.1"
            f" -keyout {key} -out {key}.csr"
        )
        _openssl(
            f"x509 -req -in {key}.csr -copy_extensions copy -days {days} -out {certificate}"
            f" -CA {self._issuer} -CAkey {self._issuer}.key"
        )
        certificate.write_text(certificate.read_text() + self._issuer.read_text())

    def client_context(self):
        return ssl.create_default_context(cafile=self.root)
