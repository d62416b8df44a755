"""Where S3's keys and addresses come from, and how keys are renewed. Every server is a mock."""

import gzip
import subprocess
from contextlib import ExitStack
from datetime import timedelta
from urllib.parse import urlsplit

import pytest

from tests.support.daemon import BUILD
from tests.support.mocks.aws import CONTAINER_TOKEN, SECRET, WEB_TOKEN, Key, MockAws
from tests.support.mocks.aws_cases import (
    ASSUMES,
    CONTAINER,
    ENDPOINTS,
    IDENTITIES,
    ROLE,
    STORED,
    VARIABLES,
    WEB,
    arrange,
    key_of,
)
from tests.support.mocks.certificates import self_signed

DRIVER = BUILD / "tests/drivers/s3"
PATH, CONTENT = "/bucket/run/object", b"content"


@pytest.fixture
def mock():
    with MockAws() as server:
        server.objects[PATH] = CONTENT
        yield server


@pytest.fixture
def start(mock, tmp_path):
    """Starts a process, and returns a function that has it download the object once more."""
    processes = []
    with ExitStack() as running:

        def run(settings, server=mock):
            command = [DRIVER, "s3://bucket/run", tmp_path / "copy"]
            pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
            environment = arrange(server, tmp_path, settings)
            process = subprocess.Popen(command, env=environment, text=True, **pipes)
            processes.append(running.enter_context(process))

            def download():
                print("object", file=process.stdin, flush=True)
                outcome = process.stdout.readline().strip()
                assert outcome != "ok" or (tmp_path / "copy").read_bytes() == CONTENT
                for secret in SECRET, WEB_TOKEN, CONTAINER_TOKEN, "secret&", "session/":
                    assert secret not in outcome
                return outcome

            return download

        yield run
    assert {process.returncode for process in processes} == {0}


@pytest.mark.parametrize("case", IDENTITIES)
def test_the_identity_is_the_one_that_botocore_takes(start, mock, case):
    settings, owner = IDENTITIES[case]
    assert (start(settings)(), mock.readers) == ("ok", [owner])


def test_the_addresses_are_those_that_botocore_takes(mock, tmp_path):
    for settings, expected in ENDPOINTS:
        environment = arrange(mock, tmp_path, {"AWS_ENDPOINT_URL": ""} | settings)
        printed = subprocess.check_output([DRIVER], env=environment, text=True)
        assert [urlsplit(url).netloc for url in printed.split()] == expected.split()


def test_a_role_is_asked_for_as_the_profile_says(start, mock):
    details = "source_profile = other\nexternal_id = a&b\nduration_seconds = 900\n"
    assert start(STORED | {"config": ASSUMES + details + "role_session_name = me"})() == "ok"
    expected = {
        "ExternalId": "a&b",
        "DurationSeconds": "900",
        "RoleSessionName": "me",
        "by": "other",
    }
    assert expected.items() <= mock.issued[0].items()


@pytest.mark.parametrize("settings", [WEB, CONTAINER], ids=["web identity", "container"])
def test_a_temporary_key_is_kept_until_s3_calls_it_expired(start, mock, settings):
    download = start(settings)
    assert (download(), download(), len(mock.issued)) == ("ok", "ok", 1)
    mock.keys["ASIA1"].expired = True
    assert (download(), download(), len(mock.issued)) == ("ok", "ok", 2)


def test_a_key_near_its_end_is_renewed_with_the_newest_token_or_else_used_up(start, mock, tmp_path):
    mock.lifetime = timedelta(minutes=2)
    download = start(WEB)
    assert download() == "ok"
    mock.web_token = "rotated"
    assert (download(), len(mock.issued)) == ("ok", 1)
    (tmp_path / "web").write_text("rotated\n")
    assert (download(), len(mock.issued)) == ("ok", 2)
    assert "Credential=ASIA2/" in mock.seen[-1]["Authorization"]


def test_an_expired_key_is_named_and_a_rewritten_file_needs_no_restart(start, mock, tmp_path):
    mock.keys["old"] = Key("old", session="session/old", expired=True)
    download = start({"credentials": f"[default]\n{key_of('old')}aws_session_token = session/old"})
    assert download() == "the key from the profile 'default' has expired; renew it"
    (tmp_path / ".aws/credentials").write_text(f"\ufeff[default]\n{key_of('other')}")
    assert (download(), mock.readers) == ("ok", ["other"])


def test_an_edited_profile_does_not_keep_the_old_role(start, mock, tmp_path):
    download = start(STORED | {"config": ASSUMES + "source_profile = other"})
    assert download() == "ok"
    (tmp_path / ".aws/config").write_text("")
    assert (download(), mock.readers) == ("ok", [ROLE, "stored"])


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (VARIABLES | {"AWS_CREDENTIAL_EXPIRATION": "2020-01-01T01:00:00+01:00"}, "has expired"),
        (VARIABLES | {"AWS_CREDENTIAL_EXPIRATION": "soon"}, "an expiry that is not like"),
        ({"AWS_PROFILE": "absent"}, "has a profile 'absent'"),
        ({"credentials": f"[default]\n\n{SECRET[:5]}"}, "credentials: line 3 is neither"),
        ({"credentials": "[default]\naws_access_key_id = x"}, "lacks its id or its secret"),
        ({"config": "[default]\ncredential_process = x"}, "uses credential_process, which is not"),
        ({"config": "[default]\nlogin_session = x"}, "uses login_session"),
        (STORED | {"config": "[default]\nsso_account_id = 1"}, "uses sso_account_id"),
        ({"config": ASSUMES + "source_profile = a\nmfa_serial = 1"}, "uses mfa_serial"),
        ({"config": ASSUMES + "credential_source = Other"}, "credential_source = Other is not"),
        ({"config": ASSUMES + "source_profile = default"}, "in a circle"),
        ({"config": ASSUMES + "source_profile = absent"}, "'absent', the source of the profile"),
        ({"config": ASSUMES}, "needs one of source_profile and credential_source"),
        (WEB | {"AWS_ROLE_ARN": ""}, "needs AWS_ROLE_ARN"),
        (WEB | {"AWS_WEB_IDENTITY_TOKEN_FILE": "{home}/absent"}, "the web identity token: "),
        (
            WEB | {"AWS_WEB_IDENTITY_TOKEN_FILE": "{home}/agent"},
            "ExpiredTokenException: Token [token] is",
        ),
        ({"AWS_CONTAINER_AUTHORIZATION_TOKEN": "wrong"}, "gave no key (HTTP 401)"),
    ],
)
def test_a_way_that_fails_is_named_and_no_other_identity_stands_in(start, mock, settings, words):
    assert words in start(CONTAINER | settings)()
    assert mock.seen == mock.issued == []


def test_without_a_key_only_s3_is_asked_and_anonymously(start, mock):
    assert "lorad has no key" in start({})()
    assert ([headers["Authorization"] for headers in mock.seen], mock.issued) == ([None], [])


def test_a_containers_token_goes_only_to_a_safe_address_and_through_no_proxy(start, mock):
    unsafe = f"http://0.0.0.0:{mock.server_port}/credentials"  # also this mock, if it were asked
    assert "must use HTTPS" in start(CONTAINER | {"AWS_CONTAINER_CREDENTIALS_FULL_URI": unsafe})()
    assert mock.issued == []
    with MockAws() as proxy:
        start(CONTAINER | {"all_proxy": proxy.url, "no_proxy": ""})()
        assert (len(mock.issued), proxy.issued, len(proxy.seen)) == (1, [], 1)


def test_the_ca_bundle_counts_for_s3_and_sts(start, tmp_path):
    context, certificate = self_signed(tmp_path)
    with MockAws(context) as secure:
        secure.objects[PATH] = CONTENT
        assert "set AWS_CA_BUNDLE" in start(VARIABLES, secure)()
        assert (
            start(
                WEB | {"AWS_CA_BUNDLE": str(certificate), "SSL_CERT_FILE": "{home}/web"}, secure
            )()
            == "ok"
        )
        assert start(WEB | {"config": f"[default]\nca_bundle = {certificate}"}, secure)() == "ok"


def test_a_bucket_in_another_region_is_found(start, mock):
    mock.region = "ap-south-1"
    assert (start(VARIABLES)(), len(mock.seen)) == ("ok", 2)


def test_a_profile_can_put_the_bucket_in_the_hosts_name(start, mock):
    """The mock is the proxy, so the name is never resolved."""
    mock.objects = {"/run/object": CONTENT}
    style = {"config": "[default]\ns3 =\n  addressing_style = virtual"}
    assert (
        start(VARIABLES | style | {"AWS_ENDPOINT_URL": f"http://localhost:{mock.server_port}"})()
        == "ok"
    )
    assert mock.seen[0]["Host"] == f"bucket.localhost:{mock.server_port}"


def test_an_encoding_is_only_a_label_unless_the_object_is_compressed(start, mock):
    download = start(VARIABLES)
    for label in "aws-chunked", "gzip, aws-chunked", "utf-8", "gzip":
        mock.labels[PATH] = {"Content-Encoding": label}
        assert download() == "ok"
    mock.objects[PATH] = gzip.compress(CONTENT)
    assert download() == "ok"
