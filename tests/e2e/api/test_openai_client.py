"""The real `openai` package, over TCP with a key."""

import pytest

from tests.support.daemon import BASE, Daemon

openai = pytest.importorskip("openai")

HELLO = [{"role": "user", "content": "Hello"}]
STEADY = {"temperature": 0, "max_tokens": 8, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def daemon(tiny):
    flags = ["--listen", "127.0.0.1:0", "--api-key", "sesame"]
    with Daemon(tiny.model(), *flags, adapters=tiny.adapters("a")) as running:
        yield running


@pytest.fixture(scope="module")
def client(daemon):
    with openai.OpenAI(
        base_url=f"http://127.0.0.1:{daemon.port}/v1",
        api_key="sesame",
        http_client=openai.DefaultHttpxClient(trust_env=False),
        _strict_response_validation=True,
    ) as connected:
        yield connected


def test_it_lists_models_and_completes(client, daemon):
    assert [model.id for model in client.models.list()] == [BASE, "a"]
    reply = client.completions.create(model="a", prompt="Hi", logprobs=2, **STEADY)
    direct = daemon.complete("Hi", model="a", max_tokens=8, ignore_eos=True)
    assert reply.choices[0].text == direct["choices"][0]["text"]
    assert len(reply.choices[0].logprobs.tokens) == reply.usage.completion_tokens == 8


def test_it_streams_a_chat(client):
    request = {"model": "a", "messages": HELLO, "logprobs": True, "top_logprobs": 1, **STEADY}
    whole = client.chat.completions.create(**request)
    *chunks, last = client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    text = "".join(chunk.choices[0].delta.content for chunk in chunks)
    assert text == whole.choices[0].message.content
    assert last.usage == whole.usage


def test_it_raises_the_right_errors(client):
    with pytest.raises(openai.NotFoundError):
        client.chat.completions.create(model="nobody", messages=HELLO)
    with pytest.raises(openai.BadRequestError) as raised:
        client.chat.completions.create(model=BASE, messages=HELLO, top_p=2)
    assert raised.value.param == "top_p"
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()


def test_it_works_with_a_tenants_key(client, daemon):
    key = daemon.post("/admin/keys", {"name": "acme", "adapters": "acme/*"}).ok()["key"]
    tenant = client.with_options(api_key=key)
    assert [model.id for model in tenant.models.list()] == [BASE]
    reply = tenant.completions.create(model=BASE, prompt=["Hi", "Ho"], n=2, **STEADY)
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    with pytest.raises(openai.NotFoundError):
        tenant.completions.create(model="a", prompt="Hi")
