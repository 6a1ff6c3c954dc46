"""Several models and adapters in one server, and reranking against sentence-transformers."""

import json
import os
import subprocess
import sys
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import numpy as np
import openai
import pytest
import tokenizers
from scripted import serving

import keras_llm
from helpers import HELLO, TEMPLATE, assert_close, edit_json, fresh_model, log_softmax, logits_of
from keras_llm.cli.serve import _named, _served
from keras_llm.families.tiny import CONFIGS
from tiny import FIXTURES, write_checkpoint

pytestmark = pytest.mark.only_on("torch")
QUERY, DOCUMENTS = "Where is the river?", ["It rose.", "Bread by the window, and a gate.", "a"]
PAIRED = "{% for m in messages %}{{ m.role }}={{ m.content }};{% endfor %}document?"
PARAMS = dict.fromkeys(
    "revision token quantize steer backend kv_cache_memory kv_cache_dtype prompt_cache "
    "prompt_cache_size".split()
) | {"dtype": "float32"}


def post(address, path, **body):
    with urlopen(Request(f"{address}{path}", json.dumps(body).encode())) as response:
        return json.load(response)


def with_tokenizer(folder, template=None):
    pipeline = tokenizers.Tokenizer.from_file(str(FIXTURES / "tokenizer/tokenizer.json"))
    pipeline.add_tokens(["yes", "no"])
    pipeline.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>"}
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def language_model(folder, template):
    fields = CONFIGS["qwen3"] | {"vocab_size": 98, "pad_token_id": 0}
    return with_tokenizer(write_checkpoint(folder, fields), template)


def classifier(folder, template=None):
    source = language_model(folder / "source", template)
    keras_llm.Classifier.from_pretrained(source, 1).save_pretrained(folder / "classifier")
    return folder / "classifier"


def scores_of(source, **fields):
    with serving(fresh_model("llama"), others=[_served("r", PARAMS | {"source": source}, [])]) as (
        at,
        _,
    ):
        results = post(at, "/v1/rerank", model="r", query=QUERY, documents=DOCUMENTS, **fields)[
            "results"
        ]
    scores = [result["relevance_score"] for result in results]
    assert scores == sorted(scores, reverse=True)
    return [result["relevance_score"] for result in sorted(results, key=lambda r: r["index"])]


@pytest.mark.parametrize("kind", ["classifier", "classifier with a template", "yes or no", "saved"])
def test_reranking_gives_a_cross_encoders_scores(kind, tmp_path):
    from sentence_transformers import CrossEncoder

    if kind.startswith("classifier"):
        source = classifier(tmp_path, PAIRED if "template" in kind else None)
    else:
        source = language_model(tmp_path / "source", PAIRED)
    prompts = (
        {"prompts": {"query": "Find"}, "default_prompt_name": "query"} if kind == "saved" else {}
    )
    theirs = CrossEncoder(str(source), model_kwargs={"dtype": "float32"}, **prompts)
    if kind == "saved":
        theirs.save(str(source := tmp_path / "saved"), create_model_card=False)
    assert_close(scores_of(source), theirs.predict([(QUERY, text) for text in DOCUMENTS]))


def test_a_chat_model_is_asked_for_yes_or_no(tmp_path):
    model = keras_llm.from_pretrained(language_model(tmp_path, TEMPLATE))
    row = _served("r", PARAMS | {"source": tmp_path}, []).reranker.row(QUERY, "It")
    assert f"<Query>: {QUERY}<unk><Document>: It</s>assistant:" in model.tokenizer.decode(row)
    expected = np.exp(log_softmax(logits_of(model, [row])[0, -1, 96:]))[0]
    assert_close(scores_of(tmp_path, max_tokens_per_doc=3)[0], expected)


def two_way(folder):
    fields = CONFIGS["gemma3"] | {"use_bidirectional_attention": True, "vocab_size": 98}
    folder = with_tokenizer(write_checkpoint(folder, fields | {"sliding_window": 8}))
    edit_json(folder / "config.json", architectures=["Gemma3TextModel"])
    return folder


@pytest.mark.slow
def test_the_command_serves_each_by_its_name(tmp_path):
    (tuned := fresh_model("llama")).save_pretrained(tmp_path / "chat")
    tuned.enable_lora(2)
    for weight in tuned.trainable_weights:
        weight.assign(np.random.default_rng(0).normal(0, 0.3, weight.shape))
    tuned.save_adapter(tmp_path / "나의 adapter")
    sources = [tmp_path / "chat", f"vectors={two_way(tmp_path / 'e')}", classifier(tmp_path)]
    command = [sys.executable, "-m", "keras_llm", "serve", *sources, "--port", "0", "--slots", "2"]
    command += ["--adapter", f"tuned={tmp_path / '나의 adapter'}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ) as server:
        try:
            address = server.stdout.readline().strip().rstrip("/")
            client = openai.OpenAI(base_url=f"{address}/v1", api_key="none")
            assert [m.id for m in client.models.list()] == [
                "chat",
                "tuned",
                "vectors",
                "classifier",
            ]
            for name, model in {"chat": fresh_model("llama"), "tuned": tuned}.items():
                reply = client.chat.completions.create(model=name, messages=HELLO, max_tokens=6)
                assert reply.choices[0].message.content == model.chat(HELLO, max_new_tokens=6)
                assert reply.model == name
            vectors = [
                e.embedding for e in client.embeddings.create(model="vectors", input=DOCUMENTS).data
            ]
            embedder = keras_llm.Embedder.from_pretrained(tmp_path / "e")
            assert_close(vectors, embedder.encode(DOCUMENTS, normalize_embeddings=True))
            asked = {
                "query": QUERY,
                "documents": [{"text": text} for text in DOCUMENTS],
                "top_n": 2,
            }
            ranked = post(address, "/v2/rerank", return_documents=True, **asked)
            assert (ranked["model"], len(ranked["results"])) == ("classifier", 2)
            assert all(r["document"]["text"] == DOCUMENTS[r["index"]] for r in ranked["results"])
            with pytest.raises(openai.NotFoundError, match="Only chat, tuned, vectors, classifier"):
                client.chat.completions.create(model="tune", messages=HELLO)
            with pytest.raises(openai.BadRequestError, match="classifier is a reranker"):
                client.responses.create(model="classifier", input="Hi")
            with pytest.raises(openai.BadRequestError, match="tuned is an adapter"):
                client.embeddings.create(model="tuned", input="a")
            with pytest.raises(HTTPError, match="400"):
                post(address, "/v1/rerank", model="vectors", **asked)
        finally:
            server.kill()


def test_two_models_need_two_names(command, tmp_path):
    code, _, error = command("serve", "a=one", "a=other", "--port", 0)
    assert code == 1 and "Two models are named a" in error


def test_a_keras_file_is_served_for_what_it_holds(tmp_path):
    folder = classifier(tmp_path)
    keras_llm.Classifier.from_pretrained(folder).save(tmp_path / "rerank.keras")
    keras_llm.Embedder((model := fresh_model("llama")).backbone).save(tmp_path / "embed.keras")
    model.save(tmp_path / "generate.keras")
    for file in tmp_path.glob("*.keras"):
        assert _served("m", PARAMS | {"source": str(file)}, []).purpose == file.stem
    assert_close(scores_of(str(tmp_path / "rerank.keras")), scores_of(str(folder)))


def test_a_link_is_served_under_its_own_name(tmp_path):
    (tmp_path / "3f9a1c").touch()
    (link := tmp_path / "m.gguf").symlink_to("3f9a1c")
    assert _named(str(link)) == ("m.gguf", str(link))
