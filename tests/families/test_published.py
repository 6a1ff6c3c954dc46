"""Published weights. A test skips, with the Hub's reason, where it cannot have them."""

import os
from pathlib import Path

import numpy as np
import pytest

import keras_llm
from helpers import SMOLLM2, assert_close, logits_of, on_torch, published
from keras_llm import verify
from tiny import FIXTURES, judge
from tiny_vision import asking

pytestmark = pytest.mark.slow
GPT2, PYTHIA = "openai-community/gpt2", "EleutherAI/pythia-160m"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TEXTS = [
    "def f(x):\n\treturn  x + 12345\n\n\n  7",
    "대한민국의 수도는 서울 🙂",
    "<|im_start|>user\nhi<|im_end|> there<|endoftext|>",
]


@pytest.mark.parametrize("source", [SMOLLM2, on_torch(GPT2)], scope="module")
class TestCheckpoint:
    def test_recorded_logits(self, source):
        recorded = verify.Reference.load(
            FIXTURES / "published" / f"{source.split('/')[1]}.safetensors"
        )
        logits = logits_of(published(source), recorded.token_ids)[0]
        assert_close(logits[:, recorded.columns["logits"]], recorded.outputs["logits"], 1e-3)

    @pytest.mark.further("jax")
    def test_greedy_text(self, source):
        import transformers

        model, tokenizer = published(source), transformers.AutoTokenizer.from_pretrained(source)
        prompt = tokenizer("The capital of France is", return_tensors="pt")
        new = judge(source).generate(**prompt, max_new_tokens=24)[0, prompt.input_ids.shape[1] :]
        expected = tokenizer.decode(new, skip_special_tokens=True)
        assert model.generate("The capital of France is", max_new_tokens=24) == expected

    @pytest.mark.only_on("torch")
    def test_token_ids(self, source):
        import transformers

        ours, theirs = (
            published(source).tokenizer,
            transformers.AutoTokenizer.from_pretrained(source),
        )
        assert [ours.encode(text) for text in TEXTS] == theirs(TEXTS).input_ids
        if theirs.chat_template:
            chat = [{"role": "user", "content": TEXTS[1]}]
            expected = theirs.apply_chat_template(chat, add_generation_prompt=True).input_ids
            assert ours.encode(ours.apply_chat_template(chat), add_special_tokens=False) == expected


@pytest.mark.only_on("torch")
def test_pythias_greedy_text():
    """Its logits are too large for 1e-3: float32 moves transformers' own by more."""
    TestCheckpoint().test_token_ids(PYTHIA)
    TestCheckpoint().test_greedy_text(PYTHIA)


@pytest.mark.further("jax")
def test_smolvlms_greedy_text_for_real_pictures():
    """They come with Matplotlib: a photograph, and a drawing with transparency."""
    import matplotlib
    import transformers
    from PIL import Image

    samples, model = Path(matplotlib.get_data_path(), "sample_data"), published(SMOLVLM)
    smaller = {"size": {"longest_edge": 1024 if "THOROUGH" in os.environ else 512}}
    model.image_processor |= smaller
    theirs = transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessorPil.from_pretrained(SMOLVLM, **smaller),
        transformers.AutoTokenizer.from_pretrained(SMOLVLM),
        image_seq_len=64,
        chat_template=transformers.Idefics3Processor.get_processor_dict(SMOLVLM)[0][
            "chat_template"
        ],
    )
    judge = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype="float32")
    for file in (samples / "grace_hopper.jpg", samples / "Minduka_Present_Blue_Pack.png"):
        messages = asking("Describe this image.", file)
        text = theirs.apply_chat_template(messages, add_generation_prompt=True)
        inputs = theirs(text=text, images=[Image.open(file)], return_tensors="pt")
        assert model.prepare_inputs(messages)["token_ids"].tolist() == inputs.input_ids.tolist()
        new = judge.generate(**inputs, max_new_tokens=16)[0, inputs.input_ids.shape[1] :]
        reply = model.chat(messages, max_new_tokens=16)
        assert reply.strip() == theirs.decode(new, skip_special_tokens=True).strip()


def test_qwen3_reference_values():
    """The figures are a tutorial's, and unconfirmed. If transformers disagrees, it decides."""
    model = published("Qwen/Qwen3-0.6B-Base")
    ids = model.tokenizer.encode("대한민국의 수도는")
    assert ids == [66845, 23573, 125496, 124785, 20401, 134013, 16560]
    logits = logits_of(model, [ids])[0, -1]
    assert model.tokenizer.decode([logits.argmax()]) == " 어디"
    assert logits.max() == pytest.approx(24.8825, abs=0.05)


@pytest.mark.only_on("torch")  # random numbers are quickest on Torch
@pytest.mark.thorough
def test_qwen3_at_full_size(tmp_path):
    published.cache_clear()
    model = keras_llm.Qwen3(
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=28,
        num_attention_heads=16,
        num_key_value_heads=8,
        rope_theta=1e6,
        tie_word_embeddings=True,
    )
    assert model.count_params() == 596_049_920
    model.save_pretrained(tmp_path)
    prompt = [66845, 23573, 125496]
    (new,) = keras_llm.Qwen3.from_pretrained(tmp_path).generate_ids([prompt], max_new_tokens=4)
    assert new == np.argmax(logits_of(model, [prompt + new])[0, 2:-1], axis=-1).tolist()
    for shard in tmp_path.glob("*.safetensors"):
        shard.unlink()
