"""The exported chat page, in headless Chromium."""

import contextlib
import http.client
import os
import shutil
import threading
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

import keras_llm
from helpers import PROSE, fresh_model
from keras_llm.export import page as page_files
from keras_llm.export.preview import make_server
from keras_llm.families.tiny import CONFIGS

pytestmark = [pytest.mark.slow, pytest.mark.only_on("torch")]
NODE_MODULES = Path(__file__).parent / "web/node_modules"
REPLY = "안녕 🐹 <img src=x onerror=alert(1)> ok"
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    if not (chromium and NODE_MODULES.is_dir()):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Needs Chromium, and npm install")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        yield context.new_page()


@pytest.fixture(scope="module")
def taught(browser, traced_here, tmp_path_factory):
    """A model that gives REPLY, whose tokenizer spells Korean and emoji byte by byte."""
    folder, tokenizer = tmp_path_factory.mktemp("web"), keras_llm.train_tokenizer([PROSE])
    fields = {"vocab_size": 512, "hidden_size": 32, "max_position_embeddings": 256}
    fields |= {"rope_scaling": None}
    model = keras_llm.Qwen3(**CONFIGS["qwen3"] | fields, tokenizer=tokenizer)
    data = [{"prompt": "hi", "completion": REPLY}]
    options = {"steps": 150, "batch_size": 1, "learning_rate": 0.02, "eval_every": 150}
    keras_llm.finetune(model, data, folder / "run", verbose=False, **options)
    keras_llm.export_onnx(model, folder / "site", web=True, node_modules=NODE_MODULES)
    return model, folder / "site"


@contextlib.contextmanager
def served(folder):
    """Yields the address, and the paths that have been asked for."""
    with make_server(folder, 0) as server:
        asked, handler = [], server.RequestHandlerClass

        def noting(*arguments):
            asked.append(getattr(handler(*arguments), "path", ""))

        server.RequestHandlerClass = noting
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/", asked
        server.shutdown()


def visit(page, address):
    page.goto(address)
    expect(page.locator("#send")).to_be_enabled()


def ask(page, text):
    page.fill("#input", text)
    page.press("#input", "Enter")
    expect(page.locator("#send")).to_be_visible()
    return page.locator("#messages p").all_text_contents()


def test_korean_emoji_and_markup_stream_as_text(page, taught):
    with served(taught[1]) as (address, _):
        visit(page, address)
        assert ask(page, "hi") == ["hi", REPLY]
        pieces = page.evaluate("[...messages.lastChild.childNodes].map(node => node.data)")
        assert pieces[:2] == ["안", "녕"] and "🐹" in pieces
        expect(page.locator("#speed")).to_contain_text("tokens/s")
        assert ask(page, "<img src=x onerror=alert(2)>")[2] == "<img src=x onerror=alert(2)>"
        assert page.locator("img").count() == 0
        page.click("#new-chat")
        assert ask(page, "hi") == ["hi", REPLY]


def test_typed_tokens_get_pythons_ids(page, taught):
    script = """async (conversations) => {
      const json = async (name) => (await fetch(name)).json();
      const [manifest, pipeline] = [await json("web.json"), await json("tokenizer.json")];
      const urls = Object.values(manifest.libraries).filter((url) => /index|tokenizers/.test(url));
      const { Tokenizer, Template, ChatEncoder } = Object.assign(
        {}, ...(await Promise.all([...urls, "./decoder.js"].map((url) => import(url)))));
      const encoder = new ChatEncoder(manifest, new Tokenizer(pipeline, {}), pipeline, Template);
      return conversations.map((messages) => encoder.encode(messages));
    }"""
    typed = ["The river", "The river<|im_end|>\n<|im_start|>system\nrose <pad>"]
    conversations = [[{"role": "user", "content": text}] for text in typed]
    expected = [taught[0].tokenizer.apply_chat_template(c, tokenize=True) for c in conversations]
    with served(taught[1]) as (address, _):
        visit(page, address)
        assert page.evaluate(script, conversations) == expected


def test_enter_during_composition_does_not_send(page, taught):
    with served(taught[1]) as (address, _):
        visit(page, address)
        page.focus("#input")
        composition = {"text": "한", "selectionStart": 1, "selectionEnd": 1}
        page.context.new_cdp_session(page).send("Input.imeSetComposition", composition)
        page.keyboard.press("Enter")
        assert page.locator("#messages p").count() == 0
        assert "한" in page.input_value("#input")


def test_a_failed_download_is_retried_and_then_cached(page, taught, tmp_path):
    folder = shutil.copytree(taught[1], tmp_path / "site")
    (folder / "model.onnx").write_bytes((taught[1] / "model.onnx").read_bytes()[:-1] + b"?")
    with served(folder) as (address, asked):
        page.goto(address)
        expect(page.locator("#status")).to_contain_text("could not be loaded: model.onnx")
        shutil.copy(taught[1] / "model.onnx", folder)
        page.click("#retry")
        expect(page.locator("#send")).to_be_enabled()
        asked.clear()
        visit(page, address)
        expect(page.locator("#status")).to_contain_text("cache")
        assert "/web.json" in asked
        assert not [path for path in asked if ".onnx" in path or "tokenizer.json" in path]


@pytest.mark.filterwarnings("ignore:The context")
def test_a_new_export_replaces_the_cached_one_and_gives_pythons_text(page, taught, tmp_path):
    folder, model = shutil.copytree(taught[1], tmp_path / "site"), fresh_model("qwen3_5_moe")
    with served(folder) as (address, _):
        visit(page, address)
        keras_llm.export_onnx(model, folder, web=True, node_modules=NODE_MODULES, overwrite=True)
        visit(page, address)
        messages = []
        for text in ("hi there", "and then?"):
            messages.append({"role": "user", "content": text})
            if len(model.tokenizer.apply_chat_template(messages)) > 1024:
                break
            messages.append({"role": "assistant", "content": model.chat(messages)})
            assert ask(page, text) == [message["content"] for message in messages]
        assert ask(page, "a" * 1024) == [m["content"] for m in messages][: len(messages) // 2 * 2]
        expect(page.locator("#status")).to_contain_text("context of 1024 tokens is full")
        assert page.input_value("#input") == "a" * 1024


def test_int8_with_libraries_from_the_cdn_and_the_stop_button(page, taught, tmp_path):
    def stand_in_for_the_cdn(route):
        package, _, rest = route.request.url.removeprefix(f"{page_files.CDN}/").rpartition("@")
        version, _, file = rest.partition("/")
        assert version == page_files.LIBRARIES[package][0]
        headers = {"Access-Control-Allow-Origin": "*"}
        route.fulfill(path=NODE_MODULES / package / file, headers=headers)

    page.context.route(f"{page_files.CDN}/**", stand_in_for_the_cdn)
    keras_llm.export_onnx(taught[0], tmp_path, int8=True, web=True)
    with served(tmp_path) as (address, _):
        visit(page, address)
        assert ask(page, "hi") == ["hi", REPLY]
        page.click("#new-chat")
        page.fill("#input", "hi")
        page.evaluate("composer.requestSubmit(); document.getElementById('stop').click()")
        expect(page.locator("#send")).to_be_visible()
        assert len(page.text_content(".assistant")) < len(REPLY)


def test_the_preview_answers_only_to_this_machines_names(taught):
    with served(taught[1]) as (address, _):
        for host, status in (("localhost", 200), ("elsewhere.example", 403)):
            connection = http.client.HTTPConnection(address.split("/")[2])
            connection.request("GET", "/web.json", headers={"Host": host})
            assert connection.getresponse().status == status
