"""Each parser gets damaged inputs, and has to end in a result or a clear error.

Here each takes a seeded sample. `make fuzz` gives each some minutes, under a cap on memory.
"""

import copy
import itertools
import json
import os
import random
import re
import time
import urllib.error
import urllib.request
from collections import Counter

import gguf
import pytest
from scripted import PARAMETERS, REPLIES, TOOLS, reply_of, serving, speaking_model, template_of

import converted
import keras_llm
from keras_llm.architecture.parameters import count_parameters
from keras_llm.checkpoints.opening import open_checkpoint, open_source
from keras_llm.families import FAMILIES, presets, read_config
from keras_llm.families.tiny import CONFIGS
from keras_llm.text.chat.replies import ReplyReader
from keras_llm.text.chat.reply_formats import format_of
from llama_cpp import SIZES, in_bytes, in_pieces, rewrite

pytestmark = [pytest.mark.only_on("torch"), pytest.mark.filterwarnings("ignore")]
SECONDS, FIRST = (float(os.environ.get(f"FUZZ_{name}", 0)) for name in ("SECONDS", "SEED"))
SCALARS = [
    None,
    True,
    False,
    -1,
    0,
    1,
    2,
    3,
    7,
    64,
    2**16,
    2**31 - 1,
    10**30,
    0.5,
    -0.5,
    1e-30,
    1e300,
]
SCALARS += [
    float("nan"),
    float("inf"),
    "",
    " ",
    "a",
    "1",
    "한",
    "\0",
    "\ud800",
    "(",
    "{{",
    "a" * 999,
]


def fuzz(case, samples, failed_once=()):
    """Calls `case` with one seeded generator after another."""
    for seed in failed_once:
        case(random.Random(seed))
    end = time.monotonic() + SECONDS
    for seed in itertools.count(int(FIRST)):
        if seed >= FIRST + samples and time.monotonic() > end:
            return print(f"{seed - FIRST:,.0f} cases")
        try:
            case(random.Random(seed))
        except BaseException as error:
            error.add_note(f"To repeat it, set FUZZ_SEED={seed}.")
            raise


def places_in(value):
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    return [place for key in keys for place in [(value, key), *places_in(value[key])]]


def damaged(whole, draw):
    """A copy of some JSON, in which a few values are lost, replaced or wrapped."""
    whole = copy.deepcopy(whole)
    for _ in range(draw.randint(1, 3)):
        if not (places := places_in(whole)):
            break
        (owner, key), (other, its) = draw.choices(places, k=2)
        old = owner[key]
        near = [old + 1, old - 1, old * 2] if type(old) in (int, float) else [[], {}]
        owner[key] = copy.deepcopy(
            draw.choice([*draw.choices(SCALARS, k=3), *near, other[its], [old], {"type": old}])
        )
        if draw.random() < 0.15:
            del owner[key]
    return whole


def test_configs():
    known = [*CONFIGS.values(), *map(presets.preset, presets.NAMES)]

    def case(draw):
        fields = draw.choice(known)
        defaults = FAMILIES[fields["model_type"]].defaults if draw.random() < 0.5 else {}
        fields = damaged(json.loads(json.dumps({**defaults, **fields})), draw)
        try:
            assert count_parameters(read_config(fields).architecture) > 0
        except ValueError as error:
            assert re.search(r"\w_\w|^seed is", str(error)), "the message names no field"

    fuzz(case, 1000)


def test_gguf_metadata(tmp_path):
    files = [converted.FOLDER / f"{name}.gguf" for name in converted.MODELS]
    for index, pipeline in enumerate([in_bytes(), in_pieces("first")]):
        tokenizer = keras_llm.Tokenizer(pipeline, {"eos_token": "</s>"}, "{{ messages }}")
        model = keras_llm.Llama(**SIZES | {"vocab_size": 800}, tokenizer=tokenizer)
        model.save_gguf(tmp_path / f"{index}.gguf", strict=False)
        files += [tmp_path / f"{index}.gguf"] * 20
    settings = {
        file: {k: f.contents() for k, f in gguf.GGUFReader(file).fields.items() if "GGUF." not in k}
        for file in set(files)
    }

    def case(draw):
        own = settings[file := draw.choice(files)]
        chosen = {key: own[key] for key in draw.sample(sorted(own), 2)}
        try:
            changed = rewrite(
                file, tmp_path / "m.gguf", dict.fromkeys(chosen) | damaged(chosen, draw)
            )
        except Exception:
            return ends.update(["the format cannot hold it"])
        try:
            source = open_source(changed)
            assert open_checkpoint(source, source.config()).dtypes()
            if tokenizer := source.tokenizer():
                assert set(tokenizer.encode("a b 한")) <= set(range(tokenizer.vocab_size))
            ends.update(["opened"])
        except ValueError as error:
            assert "m.gguf" in str(error)
            ends.update(["refused"])

    ends = Counter()
    fuzz(case, 100, failed_once=[2694])
    assert min(ends["opened"], ends["refused"]) > ends.total() / 10, ends


def test_streams_of_tool_calls():
    formats = {name: format_of(template_of(name)) for name in REPLIES}
    words = sorted({w for name in REPLIES for w in re.findall(r"<[^<>]+>|\w+|\W", reply_of(name))})

    def read(name, tools, pieces, is_cut):
        reader = ReplyReader(formats[name], tools)
        parts = [*(part for piece in pieces for part in reader.push(piece)), *reader.finish(is_cut)]
        texts = ["".join(v for k, v in parts if k == kind) for kind in ("reasoning", "content")]
        streamed, closed = [], []
        for kind, piece, _ in (value for kind, value in parts if kind == "delta"):
            streamed = [piece, ""] if kind == "open" else [streamed[0], streamed[1] + piece]
            closed += (
                [{"name": streamed[0], "arguments": json.loads(streamed[1])}]
                if kind == "close"
                else []
            )
        assert closed == [value["function"] for kind, value in parts if kind == "call"]
        return texts, json.dumps([v["function"] for k, v in parts if k == "call"], allow_nan=False)

    def case(draw):
        text = reply_of(name := draw.choice(sorted(REPLIES)), 2)
        for _ in range(draw.randint(1, 4)):
            at, more = (
                draw.randrange(len(text) + 1),
                draw.choice(words) * draw.choice([0, 1, 1, 2, 1200]),
            )
            text = text[:at] + more + text[at + draw.choice([0, 0, 1, 9, 999]) :]
        cuts, is_cut = sorted(draw.choices(range(len(text) + 1), k=6)), draw.random() < 0.5
        pieces = [text[a:b] for a, b in itertools.pairwise([0, *cuts, None])]
        tools = {"weather": damaged(PARAMETERS, draw) if draw.random() < 0.3 else PARAMETERS}
        assert read(name, tools, pieces, is_cut) == read(name, tools, [text], is_cut)

    fuzz(case, 500)


CALL = {"id": "1", "type": "function", "function": {"name": "time", "arguments": "{}"}}
MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": "a"}], "name": "b"},
    {"role": "assistant", "content": None, "reasoning_content": "c", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "d"},
]
SAMPLED = {
    "n": 2,
    "temperature": 0.5,
    "top_p": 0.9,
    "seed": 1,
    "logit_bias": {"5": 1},
    "stream": False,
}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "a", "schema": PARAMETERS}}
BODIES = [
    ("chat/completions", SAMPLED | {"messages": MESSAGES, "stop": ["x"], "logprobs": True}),
    ("chat/completions", {"messages": MESSAGES[:1], "tools": TOOLS, "tool_choice": "required"}),
    ("chat/completions", {"messages": MESSAGES[:1], "response_format": SCHEMA, "stream": True}),
    ("completions", SAMPLED | {"prompt": [[5, 6], [7]], "echo": True, "logprobs": 2}),
    ("embeddings", {"input": ["a", "b"], "dimensions": 4, "encoding_format": "base64"}),
    (
        "rerank",
        {"query": "a", "documents": ["b", {"text": "c"}], "top_n": 1, "max_tokens_per_doc": 1},
    ),
]
FORMAT = {"type": "json_schema", "schema": PARAMETERS}
RESULT = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "a"}]}
USE = {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}
MESSAGE = {
    "messages": [
        MESSAGES[0],
        {"role": "assistant", "content": [USE]},
        {"role": "user", "content": [RESULT]},
    ],
    "system": [{"type": "text", "text": "a"}],
    "tools": [{"name": "f", "input_schema": PARAMETERS, "input_examples": [{}]}],
    "thinking": {"type": "enabled", "budget_tokens": 1},
    **{"stop_sequences": ["a"], "temperature": 1, "top_p": 1, "top_k": 1, "stream": True},
}
RESPONSE = {
    "input": [
        MESSAGES[0],
        {"type": "reasoning", "summary": [], "encrypted_content": "keras_llm:YQ=="},
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "a"},
    ],
    "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "f"}]}],
    **{"instructions": "a", "reasoning": {"effort": "low"}, "top_logprobs": 1, "stream": True},
}
BODIES += [
    ("messages", MESSAGE | {"tool_choice": {"type": "tool", "name": "f"}}),
    ("messages", MESSAGE | {"output_config": {"effort": "low", "format": FORMAT}}),
    ("messages/count_tokens", MESSAGE),
    ("responses", RESPONSE | {"text": {"format": FORMAT, "verbosity": "low"}}),
    ("responses", RESPONSE | {"tool_choice": {"type": "custom", "name": "f", "namespace": "n"}}),
]
LENGTHS = {"embeddings": {}, "rerank": {}, "responses": {"max_output_tokens": 3}}


def test_requests():
    def case(draw):
        path, body = draw.choice(BODIES)
        body = damaged(body, draw) | LENGTHS.get(path, {"max_tokens": 3})
        request = urllib.request.Request(f"{address}/v1/{path}", json.dumps(body).encode())
        try:
            with urllib.request.urlopen(request, timeout=60) as response:
                assert not re.search(b"server_error|api_error", response.read()), body
        except urllib.error.HTTPError as refusal:
            assert refusal.code == 400 and json.load(refusal)["error"]["message"], body

    with serving(speaking_model()) as (address, _):
        fuzz(case, 300)
