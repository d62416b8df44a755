"""S3, STS and a container's endpoint in one server on loopback, which checks signatures."""

import hashlib
import hmac
import json
import os
import re
import threading
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote, urlsplit

KEY, SECRET, REGION = "AKIDTEST", "se/cr+et:1", "eu-west-1"
WEB_TOKEN, CONTAINER_TOKEN = "eyJ.web+token=.sig", "container-token"


@dataclass
class Key:
    owner: str  # a label, or the role that the key was issued for
    secret: str = SECRET
    session: str | None = None
    expired: bool = False


def error(status, code, message="", extra=""):
    body = f"<Error><Code>{code}</Code><Message>{message}</Message>{extra}</Error>"
    return status, {}, body.encode()


class MockAws(ThreadingHTTPServer):
    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.objects = {}  # by path: the content, or a status to answer with
        self.labels = {}  # by path: more headers
        self.cuts = {}  # by path: hang up once after this many bytes
        self.after = {}  # by path: runs once, when that object is first read
        self.keys = {KEY: Key("static")}
        self.region = REGION
        self.lifetime = timedelta(hours=1)  # of the keys that are issued
        self.web_token, self.container_token = WEB_TOKEN, CONTAINER_TOKEN
        self.seen = []  # the headers of each request to S3
        self.readers = []  # the owner of the key of each that was allowed
        self.issued = []  # what was asked for with each temporary key
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *arguments):
        self.shutdown()
        super().__exit__(*arguments)

    def environment(self, home, **extra):
        """This process's environment without any setting of AWS's, and with every service here."""
        foreign = re.compile(r"AWS_|S3_|SSL_CERT|.*_CA_BUNDLE|.*_proxy", re.I)
        kept = {name: value for name, value in os.environ.items() if not foreign.match(name)}
        # Should an endpoint be overlooked, the request ends here too.
        fence = {"all_proxy": f"http://127.0.0.1:{self.server_port}", "no_proxy": "127.0.0.1"}
        own = {"HOME": str(home), "AWS_ENDPOINT_URL": self.url, "AWS_DEFAULT_REGION": REGION}
        return {name: value for name, value in (kept | fence | own | extra).items() if value}

    def issue(self, owner, asked):
        self.issued.append(asked)
        name = f"ASIA{len(self.issued)}"
        key = self.keys[name] = Key(owner, f"secret&{name}", f"session/{name}+" + "x" * 2000)
        expiry = (datetime.now(UTC) + self.lifetime).isoformat().replace("+00:00", "Z")
        return name, key, expiry


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def signer(self, service, body_digest):
        """The key that signed the request by version 4, from its specification; or None."""
        pattern = r"Credential=(\w+)/.*SignedHeaders=(.+), *Signature=(.+)"
        signed = re.search(pattern, self.headers.get("Authorization", ""))
        key = signed and self.server.keys.get(signed[1])
        if not key or self.headers["x-amz-security-token"] != key.session:
            return None
        when, names = self.headers["x-amz-date"], signed[2]
        scope = [when[:8], self.server.region, service, "aws4_request"]
        headers = "".join(f"{name}:{self.headers[name]}\n" for name in names.split(";"))
        path = quote(unquote(urlsplit(self.path).path))
        canonical = "\n".join([self.command, path, "", headers, names, body_digest])
        digest = hashlib.sha256(canonical.encode()).hexdigest()
        signature = f"AWS4{key.secret}".encode()
        for part in [*scope, "\n".join(["AWS4-HMAC-SHA256", when, "/".join(scope), digest])]:
            signature = hmac.digest(signature, part.encode(), "sha256")
        covered = not key.session or "x-amz-security-token" in names
        return key if covered and signature.hex() == signed[3] else None

    def container(self):
        if self.headers["Authorization"] != self.server.container_token:
            return 401, {}, b""
        name, key, expiry = self.server.issue("container", {})
        parts = {"AccessKeyId": name, "SecretAccessKey": key.secret, "Token": key.session}
        return 200, {}, json.dumps(parts | {"Expiration": expiry}).encode()

    def sts(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        asked = dict(parse_qsl(body.decode()))
        action = asked["Action"]
        if action == "AssumeRole":
            if not (signer := self.signer("sts", hashlib.sha256(body).hexdigest())):
                return error(403, "SignatureDoesNotMatch")
            asked["by"] = signer.owner
        elif (token := asked["WebIdentityToken"]) != self.server.web_token:
            return error(400, "ExpiredTokenException", f"Token {token} is expired")
        name, key, expiry = self.server.issue(asked["RoleArn"], asked)
        answer = f"""<{action}Response xmlns="https://sts.amazonaws.com/doc/2011-06-15/">
          <{action}Result><Credentials>
            <SessionToken>{key.session}</SessionToken><AccessKeyId>{name}</AccessKeyId>
            <SecretAccessKey>{key.secret.replace("&", "&amp;")}</SecretAccessKey>
            <Expiration>{expiry}</Expiration>
          </Credentials></{action}Result></{action}Response>"""
        return 200, {}, answer.encode()

    def s3(self, path):
        server = self.server
        server.seen.append(self.headers)
        authorization = self.headers.get("Authorization", "")
        if authorization and f"/{server.region}/" not in authorization:
            return error(
                400, "AuthorizationHeaderMalformed", "", f"<Region>{server.region}</Region>"
            )
        if not (key := self.signer("s3", self.headers.get("x-amz-content-sha256", ""))):
            return error(403, "AccessDenied", "Access Denied")
        if key.expired:
            return error(
                400, "ExpiredToken", "It has expired.", f"<Token-0>{key.session}</Token-0>"
            )
        server.readers.append(key.owner)
        content = server.objects.get(path, 404)
        server.after.pop(path, lambda: None)()
        if not isinstance(content, bytes):
            return content, {"Location": "/bucket/elsewhere"}, b""
        etag = {"ETag": f'"{hashlib.sha256(content).hexdigest()}"'}
        return 200, etag | server.labels.get(path, {}), content

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        if self.command == "POST":
            status, headers, body = self.sts()
        else:
            status, headers, body = self.container() if path == "/credentials" else self.s3(path)
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: self.server.cuts.pop(path, None)])

    do_HEAD = do_POST = do_GET
