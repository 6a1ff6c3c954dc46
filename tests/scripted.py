"""A tiny model that speaks each format of replies, and can be told what to say."""

import contextlib
import functools
import re
import threading
from unittest import mock

import keras
import numpy as np
import tokenizers

import keras_llm
from keras_llm.families.tiny import CONFIGS
from keras_llm.generation.sampling.sampler import Sampler

ARGUMENTS = {"city": 'A "b"\n서울', "days": 3, "code": "7", "more": {"k": [1.5, True, "s", None]}}
AS_JSON = (
    '{"city": "A \\"b\\"\\n서울", "days": 3, "code": "7", "more": {"k": [1.5, true, "s", null]}}'
)
_PAIRS = {"city": 'A "b"\n서울', "days": "3", "code": "7", "more": '{"k": [1.5, true, "s", null]}'}
_TAGS = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in _PAIRS.items())
_GLM = "".join(f"<arg_key>{k}</arg_key>\n<arg_value>{v}</arg_value>\n" for k, v in _PAIRS.items())
_GEMMA = '{city:~A "b"\n서울~,days:3,code:~7~,more:{k:[1.5,true,~s~,null]}}'.replace("~", '<|"|>')
_PYTHON = """(city='A "b"\\n서울', days=3, code='7', more={"k": [1.5, True, "s", None]})"""
_THINK = "<think>\nHm, rain.\n</think>\n\nLet me see."


def _deepseek(text):
    bar = "\N{FULLWIDTH VERTICAL LINE}"
    return re.sub(
        r"<(calls?_\w+|sep)>", lambda m: f"<{bar}tool▁{m[1].replace('_', '▁')}{bar}>", text
    )


# As the published templates write a turn: what is before the calls, a call, between two, after.
REPLIES = {
    "qwen": (
        f"{_THINK}\n",
        f'<tool_call>\n{{"name": "weather", "arguments": {AS_JSON}}}\n</tool_call>',
        "\n",
        "",
    ),
    "qwen3_5": (
        f"{_THINK}\n\n",
        f"<tool_call>\n<function=weather>\n{_TAGS}</function>\n</tool_call>",
        "\n",
        "",
    ),
    "glm": (f"\n{_THINK}\n", f"<tool_call>weather\n{_GLM}</tool_call>", "\n", ""),
    "glm4_7": (_THINK, f"<tool_call>weather{_GLM}</tool_call>".replace(">\n<", "><"), "", ""),
    "llama": ("", f'{{"name": "weather", "parameters": {AS_JSON}}}', None, ""),
    "mistral": (
        "[THINK]Hm, rain.[/THINK]Let me see.",
        f"[TOOL_CALLS]weather[ARGS]{AS_JSON}",
        "",
        "",
    ),
    "mistral_v3": (
        "Let me see.[TOOL_CALLS] [",
        f'{{"name": "weather", "arguments": {AS_JSON}, "id": "abcdefghi"}}',
        ", ",
        "]",
    ),
    "gemma4": (
        "<|channel>thought\nHm, rain.\n<channel|>Let me see.",
        f"<|tool_call>call:weather{_GEMMA}<tool_call|>",
        "",
        "",
    ),
    "deepseek": (
        _deepseek(f"{_THINK}<calls_begin>"),
        _deepseek(f"<call_begin>function<sep>weather\n```json\n{AS_JSON}\n```<call_end>"),
        "\n",
        _deepseek("<calls_end>"),
    ),
    "deepseek_v3_1": (
        _deepseek(f"{_THINK}<calls_begin>"),
        _deepseek(f"<call_begin>weather<sep>{AS_JSON}<call_end>"),
        "",
        _deepseek("<calls_end>"),
    ),
    "gpt_oss": (
        "<|channel|>analysis<|message|>Hm, rain.<|end|><|start|>assistant",
        f" to=functions.weather<|channel|>commentary json<|message|>{AS_JSON}",
        None,
        "",
    ),
    "lfm2": (f"{_THINK}<|tool_call_start|>[", f"weather{_PYTHON}", ", ", "]<|tool_call_end|>"),
}
_FURTHER_SIGNS = {"llama": "ipython", "mistral_v3": "[INST]"}
PARAMETERS = {
    "type": "object",
    "properties": {
        "unit": {"type": "string", "enum": ["C", "F"]},
        "city": {"type": "string", "maxLength": 9},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "code": {"anyOf": [{"type": "string", "pattern": "^[0-9]$"}, {"type": "null"}]},
        "at": {"$ref": "#/$defs/Point"},
    },
    "required": ["city", "days"],
    "$defs": {"Point": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "time", "parameters": {"type": "object"}}},
]
# It writes a reply again just as the model did, as the published ones do.
FAITHFUL = (
    "{% if tools %}{{ tools | map(attribute='function.name') | join(' ') }}{% endif %}"
    "{% for m in messages %}<go>{{ m.role }}:"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content }}{% for c in m.tool_calls %}{{ '\n' }}<tool_call>\n{{ c.function | tojson }}\n"
    "</tool_call>{% endfor %}<done>{% endfor %}{% if add_generation_prompt %}<go>assistant:"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


def chain_of_refs(links, link=lambda to: {"properties": {"a": to}, "required": ["a"]}):
    chain = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(links)}
    return {"$ref": "#/$defs/d0", "$defs": chain | {f"d{links}": {"type": "integer"}}}


def reply_of(name, calls=1):
    before, call, between, after = REPLIES[name]
    return before + (between or "").join([call] * calls) + after


def template_of(name, opening=""):
    """The comment has the markers that the published template has."""
    return (
        f"{{# {reply_of(name)} {_FURTHER_SIGNS.get(name, '')} #}}"
        "{% if tools %}{{ tools | map(attribute='function.name') | join(' ') }}{% endif %}"
        "{% for m in messages %}<go>{{ m.role }}:{{ m.content }}"
        "{% for c in m.tool_calls %}{{ c.function.name }}"
        "{{ c.function.arguments | tojson }}{% endfor %}<done>{% endfor %}"
        f"{{% if add_generation_prompt %}}<go>assistant:{opening}{{% endif %}}"
        "{% if enable_thinking is false %}<think></think>{% endif %}"
    )


@functools.cache
def speaking_model(context=4096):
    """Its tokens are bytes, and the markers of every format."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    pipeline = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    pipeline.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    pipeline.decoder = tokenizers.decoders.ByteLevel()
    said = "".join(map(reply_of, REPLIES)) + "<|constrain|>"
    markers = set(re.findall(r"<(?!/?function|/?parameter)[^<>\s]+>|\[[/A-Z_]+\]", said))
    pipeline.add_special_tokens(["<done>", "<go>", *sorted(m for m in markers if "think" not in m)])
    pipeline.add_tokens(["<think>", "</think>"])
    tokenizer = keras_llm.Tokenizer(pipeline, {"eos_token": "<done>"}, template_of("qwen"))
    keras.utils.set_random_seed(0)
    fields = {"vocab_size": 320, "eos_token_id": 256, "max_position_embeddings": context}
    fields |= {"rope_scaling": None, "initializer_range": 0.2}
    return keras_llm.Llama(**CONFIGS["llama"] | fields, tokenizer=tokenizer)


@contextlib.contextmanager
def saying(text, pause=0.0):
    """Every row gives this text, or what this function makes of its prompt, and then stops."""
    tokenizer = speaking_model().tokenizer

    @functools.cache
    def tokens_for(request):
        said = text(tokenizer.decode(request.params.prompt)) if callable(text) else text
        return [*tokenizer.encode(said), 256]

    def token_at(place):
        tokens = tokens_for(place.request)
        return tokens[len(place.request.events)] if place.known is None else place.known

    def choose(self, logits, places):
        threading.Event().wait(pause)
        return np.array([token_at(place) if place else 0 for place in places], "int32")

    with mock.patch.object(Sampler, "choose", choose):
        yield


@contextlib.contextmanager
def serving(model, context=1024, slots=4, queue=8, draft=None, others=(), **access):
    """Yields the address, and the service. `others` are further `Served` models."""
    from keras_llm.serving import app, limits, service
    from keras_llm.serving.protocol import guard
    from keras_llm.serving.served import Served

    models = dict.fromkeys([Served(model, "tiny"), *others], limits.Limits(context, slots, queue))
    own = service.Service(models, draft)
    own.targets["tiny"].runner.scheduler.prepare_to_serve(slots, context)
    server = app.make_server(app.make_app(own, guard.Access(**access)))
    (bound := app.bind("127.0.0.1", 0)).listen()
    (thread := threading.Thread(target=server.run, args=[[bound]], daemon=True)).start()
    try:
        yield f"http://127.0.0.1:{bound.getsockname()[1]}", own
    finally:
        server.should_exit = True
        thread.join()
