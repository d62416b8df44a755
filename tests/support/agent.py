"""A model that thinks, calls a tool and answers on cue, for tests of the dialects of agents.

Each piece of its script is one token. Biases put them in order, and a large repetition penalty
keeps it from saying a piece twice, or one that the prompt has.
"""

import json
import uuid

import jinja2

from tests.oracle.tokenizer import END
from tests.support.daemon import BASE
from tests.support.scripted_model import FIRST_PIECE, ScriptedModel

TEMPLATE = (
    "{% if tools %}Call one in <tool_call></tool_call>: {{ tools | tojson }}\n{% endif %}"
    "{% for message in messages %}[{{ message.role }}{{ message.tool_call_id }}]\n"
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
    "{{ message.content }}{% for call in message.tool_calls %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n'
    "</tool_call>{% endfor %}\n{% endfor %}"
    "{% if reasoning_effort %}Effort: {{ reasoning_effort }}\n{% endif %}"
    "{% if add_generation_prompt %}[assistant]\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)

THINK = ["<think>Count", " the boxes.</think>"]
CALL = ['<tool_call>\n{"name": "order", "arguments": {"bo', 'xes": 9}}\n</tool_call>']
ANSWER = ["Nine are", " on the way."]
PIECES = [*THINK, *CALL, *ANSWER]
THOUGHT, ARGUMENTS, TEXT = "Count the boxes.", '{"boxes": 9}', "".join(ANSWER)

# Fields under which the first token is "a", and no second one is possible.
DEAD_END = {"structured_outputs": {"regex": "ab"}, "allowed_token_ids": [ord("a")]}

SCHEMA = {"type": "object", "properties": {"boxes": {"type": "integer"}}, "required": ["boxes"]}
ORDER = {"name": "order", "description": "Orders boxes", "parameters": SCHEMA}


def write_model(tiny, folder):
    ScriptedModel(tiny, folder, PIECES, special=())
    settings = {"eos_token": f"<{END}>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def saying(*pieces):
    """The fields of a request that make the model say these and stop."""
    order = [*(FIRST_PIECE + PIECES.index(piece) for piece in pieces), END]
    biases = {str(token): 100 - 12 * place for place, token in enumerate(order)}
    return {"logit_bias": biases, "temperature": 0, "repetition_penalty": 1000}


def calling_then_answering():
    """The model stops after its call, and answers once the prompt has that call."""
    stop = {
        "stop_token_ids": [FIRST_PIECE + PIECES.index(CALL[-1])],
        "include_stop_str_in_output": True,
    }
    return saying(*CALL, *ANSWER) | stop


def render(messages, **variables):
    """The prompt by Jinja, set up as transformers does."""
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True)
    environment.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)
    variables = {"add_generation_prompt": True} | variables
    return environment.from_string(TEMPLATE).render(messages=messages, **variables)


def cached_prompt(daemon, prompt):
    """A salt under which only this prompt is cached, and the usage of a request that repeats it.

    A request with that salt and the same usage has the same tokens, up to its last page.
    """
    salt = {"cache_salt": uuid.uuid4().hex}
    for _ in range(2):
        usage = daemon.complete(prompt, model=BASE, max_tokens=1, **salt)["usage"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    assert cached > 0
    return salt, usage["prompt_tokens"], cached


def named_events(call):
    """The events of a stream, each of which must be named after its type."""
    reply = call.reply()
    assert reply.headers["Content-Type"] == "text/event-stream", reply.text
    events = []
    for frame in reply.text.removesuffix("\n\n").split("\n\n"):
        name, data = frame.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events
