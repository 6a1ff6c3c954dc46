"""`Embedder`, against sentence-transformers."""

import json
import shutil
from importlib import import_module

import keras
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import keras_llm
from helpers import assert_close, checkpoint, edit_json, on_torch, shared_model
from keras_llm import Embedder, Tokenizer
from keras_llm.checkpoints.sentence_folder import POOLINGS
from keras_llm.families.tiny import CONFIGS
from keras_llm.models.heads import feeding
from tiny import FIXTURES, judge, write_checkpoint

TEXTS = ["The River rose.", "a", "By morning the water stood at the second step.", " bread ", "No"]
PROMPTS = {"query": "Find: ", "document": ""}


def plain_folder(folder, template=False, name="llama"):
    shutil.copytree(checkpoint(name), folder)
    tokenizer = Tokenizer.from_folder(FIXTURES / "tokenizer")
    tokenizer.chat_template = tokenizer.chat_template if template else None
    tokenizer.save(folder)
    edit_json(folder / "tokenizer_config.json", pad_token="<unk>", padding_side="left")
    return str(folder)


def library():
    return import_module("sentence_transformers")


def written(folder, pooling, *further, template=False, include_prompt=True, **options):
    """It saves the model without a head, although the two matrices are not tied."""
    modules = library().sentence_transformer.modules
    first = modules.Transformer(
        plain_folder(folder / "plain", template),
        max_seq_length=30,
        model_kwargs={"dtype": "float32"},
    )
    pooled = modules.Pooling(16, pooling, include_prompt=include_prompt)
    further = [modules.Dense(16, 8) if kind == "dense" else modules.Normalize() for kind in further]
    theirs = library().SentenceTransformer(
        modules=[first, pooled, *further], prompts=PROMPTS, **options
    )
    theirs.save(str(folder / "saved"), create_model_card=False)
    return folder / "saved"


def assert_same(folder, **options):
    ours = Embedder.from_pretrained(folder)
    theirs = library().SentenceTransformer(str(folder), model_kwargs={"dtype": "float32"})
    actual = ours.encode(TEXTS, batch_size=3, **options)
    assert isinstance(actual, np.ndarray) and actual.dtype == "float32"
    assert_close(actual, theirs.encode(TEXTS, **options))
    return ours, actual


pytestmark = pytest.mark.filterwarnings("ignore:.*are cut")


@pytest.mark.parametrize("pooling", [tuple(POOLINGS), on_torch("lasttoken"), on_torch("mean")])
@pytest.mark.parametrize("include_prompt", [on_torch(True), False])
def test_every_pooling(pooling, include_prompt, tmp_path):
    assert_same(written(tmp_path, pooling, include_prompt=include_prompt), prompt_name="query")


@pytest.mark.parametrize("template", [False, on_torch(True)])
@pytest.mark.further
def test_a_default_prompt_dense_normalising_and_truncation(template, tmp_path):
    options = {"default_prompt_name": "query", "truncate_dim": 6, "template": template}
    ours, expected = assert_same(written(tmp_path, "lasttoken", "dense", "normalize", **options))
    ours.save(tmp_path / "m.keras")
    assert_close(keras.saving.load_model(tmp_path / "m.keras").encode(TEXTS[0]), expected[0])
    assert ours.encode([]).shape == (0, 6)
    ours.save_pretrained(tmp_path / "again")
    assert_close(assert_same(tmp_path / "again")[1], expected)
    Embedder(ours.backbone, ["mean", "cls"], lower_case=True).save_pretrained(tmp_path / "again")
    assert assert_same(tmp_path / "again")[1].shape == (5, 32)
    assert not (tmp_path / "again/2_Dense").exists()


@pytest.mark.once
@given(st.lists(st.integers(1, 9) | st.integers(1, 3000), max_size=70), st.integers(1, 40))
def test_a_batch_is_never_mostly_padding(lengths, size):
    batches = feeding.by_length([[0] * length for length in lengths], size)
    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    for own in ([lengths[index] for index in batch] for batch in batches):
        assert len(own) <= size and len(own) * max(own) <= max(1.5 * sum(own), 2048)


@pytest.mark.only_on("torch")
def test_a_folder_in_the_older_layout(tmp_path):
    """As Qwen3-Embedding's is: it has a chat template, which is not used."""
    folder = written(tmp_path, "mean", "normalize", template=True)
    flags = {f"pooling_mode_{flag}": mode == "lasttoken" for mode, flag in POOLINGS.items()}
    (folder / "1_Pooling/config.json").write_text(
        json.dumps(flags | {"word_embedding_dimension": 16})
    )
    (folder / "sentence_bert_config.json").write_text(
        '{"max_seq_length": 20, "do_lower_case": true}'
    )
    assert_same(folder, prompt="Other: ", truncate_dim=5, normalize_embeddings=True)


@pytest.mark.only_on("torch")
@pytest.mark.parametrize("template", [False, True])
def test_a_plain_checkpoint(template, tmp_path):
    assert_same(plain_folder(tmp_path / "plain", template))


@pytest.mark.only_on("torch")
def test_what_is_refused(tmp_path):
    folder = written(tmp_path, "mean", "normalize")
    with pytest.raises(ValueError, match='prompt_name is "quer"'):
        Embedder.from_pretrained(folder).encode("a", prompt_name="quer")
    with pytest.raises(ValueError, match="pooling"):
        Embedder(shared_model("llama").backbone, "last")
    modules = folder / "modules.json"
    modules.write_text(modules.read_text().replace('.Normalize"', '.LSTM"'))
    with pytest.raises(ValueError, match="LSTM"):
        Embedder.from_pretrained(folder)


def test_two_way_attention_is_transformers_and_cannot_generate(tmp_path):
    """As EmbeddingGemma has it, with texts longer than its window, in a padded batch."""
    fields = CONFIGS["gemma3"] | {"use_bidirectional_attention": True, "sliding_window": 8}
    write_checkpoint(tmp_path / "model", fields)
    Tokenizer.from_folder(FIXTURES / "tokenizer").save(tmp_path / "model")
    theirs = judge(tmp_path / "model").model
    options = {"pooling": "mean", "as_messages": False}
    ours = Embedder.from_pretrained(tmp_path / "model", **options)
    rows = (torch.tensor([ours.tokenizer.encode(text)]) for text in TEXTS)
    expected = [theirs(row).last_hidden_state[0].mean(0).detach().numpy() for row in rows]
    ours.save(tmp_path / "embedder.keras")
    ours.save_pretrained(tmp_path / "saved")
    for each in (
        ours,
        *(Embedder.from_pretrained(tmp_path / n) for n in ("embedder.keras", "saved")),
    ):
        assert_close(each.encode(TEXTS), expected)
    with pytest.raises(ValueError, match="Embedder"):
        keras_llm.from_pretrained(tmp_path / "model")
    with pytest.raises(ValueError, match="Embedder"):
        keras_llm.Gemma3(**fields)
    with pytest.raises(ValueError, match="cannot be written"):
        ours.save_gguf(tmp_path / "m.gguf", strict=False)
