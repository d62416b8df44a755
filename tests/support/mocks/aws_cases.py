"""Settings of AWS's, each with the identity or the addresses that botocore takes from it."""

from tests.support.mocks.aws import CONTAINER_TOKEN, SECRET, WEB_TOKEN, Key

OWNERS = ("variables", "stored", "config", "other")
ROLE, FURTHER = "arn:aws:iam::123456789012:role/reader", "arn:aws:iam::123456789012:role/further"


def key_of(owner):
    return f"aws_access_key_id = {owner}\naws_secret_access_key = {SECRET}\n"


VARIABLES = {"AWS_ACCESS_KEY_ID": "variables", "AWS_SECRET_ACCESS_KEY": SECRET}
WEB = {"AWS_WEB_IDENTITY_TOKEN_FILE": "{home}/web", "AWS_ROLE_ARN": ROLE}
CONTAINER = {
    "AWS_CONTAINER_CREDENTIALS_FULL_URI": "{url}/credentials",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN": CONTAINER_TOKEN,
}
STORED = {"credentials": f"[default]\n{key_of('stored')}[other]\n{key_of('other')}"}
ASSUMES = f"[default]\nrole_arn = {ROLE}\n"
AS_TYPED = f"""# mine\r\n[profile "a b"] ; note\r\n  AWS_ACCESS_KEY_ID: config \r\n\r\n  ; old\r
  aws_secret_access_key={SECRET}\r\n  s3 =\r\n    aws_access_key_id = nested\r\n"""

# The variables, with "config" and "credentials" for the two files; and who then reads the object.
IDENTITIES = {
    "variables first": (
        VARIABLES | WEB | CONTAINER | STORED | {"AWS_PROFILE": "other"},
        "variables",
    ),
    "default profile": (
        STORED | CONTAINER | {"config": f"[default]\n{key_of('config')}"},
        "stored",
    ),
    "named profile": (STORED | {"AWS_PROFILE": "other"}, "other"),
    "older variable": (
        STORED | {"AWS_DEFAULT_PROFILE": "other", "AWS_PROFILE": "default"},
        "other",
    ),
    "as typed": ({"config": AS_TYPED, "AWS_PROFILE": "a b"}, "config"),
    "value of several lines": (
        {"config": f"[default]\nnote = one\n  two\n{key_of('config')}"},
        "config",
    ),
    "moved file": (
        {"config": STORED["credentials"], "AWS_SHARED_CREDENTIALS_FILE": "$HOME/.aws/config"},
        "stored",
    ),
    "web identity": (WEB | STORED | CONTAINER, ROLE),
    "web identity in a profile": (
        {"config": ASSUMES + "web_identity_token_file = {home}/web"},
        ROLE,
    ),
    "container": (CONTAINER, "container"),
    "container's token file": (
        CONTAINER
        | {
            "AWS_CONTAINER_AUTHORIZATION_TOKEN": "stale",
            "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": "{home}/agent",
        },
        "container",
    ),
    "role": (STORED | {"config": ASSUMES + "source_profile = other"}, ROLE),
    "role of its own key": (STORED | {"config": ASSUMES + "source_profile = default"}, ROLE),
    "role of a container": (
        CONTAINER | {"config": ASSUMES + "credential_source = EcsContainer"},
        ROLE,
    ),
    "role of a role": (
        STORED
        | {
            "AWS_PROFILE": "b",
            "config": f"[profile a]\nrole_arn = {ROLE}\nsource_profile = other\n"
            f"[profile b]\nrole_arn = {FURTHER}\nsource_profile = a\n",
        },
        FURTHER,
    ),
}

SERVICES = """[default]
endpoint_url = http://localhost:1
services = mine
[services mine]
s3 =
  endpoint_url = http://localhost:2
"""
FIPS, DUAL = {"AWS_USE_FIPS_ENDPOINT": "true"}, {"AWS_USE_DUALSTACK_ENDPOINT": "true"}

# The hosts of S3 and STS. They are only ever printed.
ENDPOINTS = [
    ({}, "s3.eu-west-1.amazonaws.com sts.eu-west-1.amazonaws.com"),
    (
        {"AWS_DEFAULT_REGION": "", "config": "[default]\nregion = cn-north-1"},
        "s3.cn-north-1.amazonaws.com.cn sts.cn-north-1.amazonaws.com.cn",
    ),
    (DUAL, "s3.dualstack.eu-west-1.amazonaws.com sts.eu-west-1.api.aws"),
    (
        FIPS | {"AWS_DEFAULT_REGION": "us-east-2"},
        "s3-fips.us-east-2.amazonaws.com sts-fips.us-east-2.amazonaws.com",
    ),
    (
        FIPS | {"AWS_DEFAULT_REGION": "us-gov-west-1"},
        "s3-fips.us-gov-west-1.amazonaws.com sts.us-gov-west-1.amazonaws.com",
    ),
    ({"config": SERVICES}, "localhost:2 localhost:1"),
    ({"config": SERVICES, "AWS_ENDPOINT_URL_STS": "http://localhost:3"}, "localhost:2 localhost:3"),
    ({"config": SERVICES, "AWS_ENDPOINT_URL": "http://localhost:4"}, "localhost:4 localhost:4"),
    (
        {"config": SERVICES, "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "true"},
        "s3.eu-west-1.amazonaws.com sts.eu-west-1.amazonaws.com",
    ),
]


def arrange(mock, home, settings):
    """Writes the files, and returns the environment."""
    mock.keys |= {owner: Key(owner) for owner in OWNERS}
    (home / ".aws").mkdir(exist_ok=True)
    (home / "web").write_text(WEB_TOKEN)
    (home / "agent").write_text(CONTAINER_TOKEN)
    filled = {name: value.format(home=home, url=mock.url) for name, value in settings.items()}
    for name in "config", "credentials":
        (home / ".aws" / name).write_text(filled.pop(name, ""))
    return mock.environment(home, **filled)
