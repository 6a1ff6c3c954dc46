"""The chat page, exported and served, in Chromium and Firefox, and in WebKit if it is there."""

import base64
import contextlib
import http.client
import json
import math
import os
import re
import shutil
import sys
import threading
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from scripted import saying, serving, speaking_model
from selenium import webdriver
from selenium.common import TimeoutException
from selenium.webdriver.support.wait import WebDriverWait
from web.relay import Relay
from web.replies import LITERAL, MIXED, ORDINARY

import keras_llm
from helpers import PROSE, fresh_model, shared_vision, thorough
from keras_llm.export import page as page_files
from keras_llm.export.preview import make_server
from keras_llm.families.tiny import CONFIGS
from tiny_vision import picture

pytestmark = [pytest.mark.slow, pytest.mark.only_on("torch")]
NODE_MODULES = Path(__file__).parents[1] / "web/node_modules"
REPLY = "안녕 🐹 <img src=x onerror=alert(1)> ok"
expect.set_options(timeout=60_000)


def lack(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"Needs {what}. Run `make browser`.")


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    if not (chromium and NODE_MODULES.is_dir()):
        lack("Chromium, and npm install")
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
    expect(page.locator("#messages [aria-busy]")).to_have_count(0)
    return page.locator("#messages p").all_text_contents()


def test_korean_emoji_and_markup_stream_as_text(page, taught):
    page.add_init_script("""window.pieces = [];
      Worker = class extends Worker {
        constructor(...given) {
          super(...given);
          this.addEventListener("message", ({ data }) => data.piece && pieces.push(data.piece));
        }
      };""")
    with served(taught[1]) as (address, _):
        visit(page, address)
        assert ask(page, "hi") == ["hi", REPLY]
        pieces = page.evaluate("pieces")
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
        expect(page.locator(".note")).to_have_text("Stopped")
        assert len(page.text_content(".answer")) < len(REPLY)


@pytest.mark.parametrize(
    "name", ["tokenizers.min.mjs", "simd-threaded.wasm", thorough("decoder.js"), "worker.js"]
)
def test_a_missing_file_is_named_and_retry_finds_it(page, taught, tmp_path, name):
    folder = shutil.copytree(taught[1], tmp_path / "site")
    (file,) = folder.glob(f"*{name}")
    file.unlink()
    with served(folder) as (address, _):
        page.goto(address)
        expect(page.locator("#status")).to_contain_text(f"{file.name} is missing")
        shutil.copy(taught[1] / file.name, folder)
        page.click("#retry")
        expect(page.locator("#send")).to_be_enabled()


def test_a_stalled_download_says_so(page, taught):
    page.clock.install()
    page.context.route("**/model.onnx*", lambda route: None, times=1)
    with served(taught[1]) as (address, _):
        with page.context.expect_event("request", lambda request: "model.onnx" in request.url):
            page.goto(address)
        page.clock.run_for(11_000)
        expect(page.locator("#status")).to_contain_text("stalled")
        page.click("#retry")
        expect(page.locator("#send")).to_be_enabled()


def test_the_runtime_does_not_count_as_stalled_while_it_arrives(page, taught):
    page.add_init_script("""addEventListener("DOMContentLoaded", () => {
        window.said = [];
        const note = (all) => said.push(...all.map((each) => each.addedNodes[0]?.data));
        new MutationObserver(note).observe(document.getElementById("status"), { childList: true });
    })""")
    with served(taught[1]) as (address, _):
        visit(page, address)
    assert page.evaluate("said").count("Downloading ONNX Runtime") > 1


@pytest.fixture(params=["exported", "served"])
def either(request, taught):
    """The address of one page or the other, with the same model."""
    with (
        served(taught[1]) if request.param == "exported" else serving(taught[0], 256) as (
            address,
            _,
        )
    ):
        yield address


def test_nothing_typed_is_lost(page, either):
    visit(page, either)
    assert ask(page, "hi") == ["hi", REPLY]
    page.fill("#input", paste := "한" * 300)
    page.evaluate("composer.requestSubmit(); input.value = 'x'")
    expect(page.locator("#input")).to_have_value(f"{paste}\nx")
    page.reload()
    expect(page.locator("#messages p")).to_have_text(["hi", REPLY])
    expect(page.locator("#input")).to_have_value(f"{paste}\nx")


def test_a_long_prompt_shows_its_progress(page, taught):
    watch = """window.said = [];
      const status = document.getElementById("status");
      new MutationObserver(() => said.push(status.textContent))
        .observe(status, { childList: true });"""
    with served(taught[1]) as (exported, _), serving(speaking_model()) as (address, _), saying("a"):
        for each, text in ((exported, "한" * 70), (address, "한" * 300)):
            visit(page, each)
            page.evaluate(watch)
            ask(page, text)
            assert len({line for line in page.evaluate("said") if line.startswith("Reading")}) > 1


CODE = f"print('<b>{'wide ' * 60}')\n"
MARKDOWN = f"**Bold** <script>alert(1)</script>\n\n```python\n{CODE}```\n"
MARKDOWN += "[a](javascript:alert(1)) ![b](/b.png) [c](https://example.org)"


def test_markdown_is_safe_and_code_scrolls_and_is_copied(page, either):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    saved = {"messages": [{"role": "assistant", "content": MARKDOWN}], "draft": "", "key": ""}
    page.add_init_script(f"sessionStorage['keras-llm /'] = {json.dumps(json.dumps(saved))}")
    visit(page, either)
    expect(page.locator("#messages strong")).to_have_text("Bold")
    assert not page.locator("#messages :is(script, img, b, [href^=javascript])").count()
    assert page.locator("pre").evaluate("pre => pre.scrollWidth > pre.clientWidth")
    assert page.evaluate("messages.scrollWidth === messages.clientWidth")
    expect(page.locator("pre code")).to_have_css("font-family", re.compile("monospace"))
    page.click(".copy")
    expect(page.locator(".copy")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == CODE


def test_a_double_click_is_one_action_and_the_view_follows(page):
    lines = "<think>Hm.</think>" + "a\n" * 400
    at_end = "messages.scrollHeight - messages.scrollTop - messages.clientHeight < 2"
    with serving(speaking_model()) as (address, _), saying(lines, pause=0.02):
        visit(page, address)
        page.fill("#input", "hi")
        page.dblclick("#send")
        expect(page.locator("details")).to_have_text("ReasoningHm.")
        page.set_viewport_size({"width": 390, "height": 300})
        expect(page.locator(".answer")).to_contain_text(re.compile("(a\n){26}"))
        assert page.evaluate(f"{at_end} && messages.scrollTop > 0")
        page.fill("#input", "a draft")
        page.dblclick("#stop", delay=80)
        expect(page.locator(".note")).to_have_text("Stopped")
        assert page.locator(".user").count() == 1 and page.input_value("#input") == "a draft"


def test_an_image_is_attached_pasted_or_dropped(page, tmp_path):
    hand_over = """([kind, bytes, type]) => {
      const data = new DataTransfer();
      data.items.add(new File([new Uint8Array(bytes)], "<b>.png", { type }));
      const given = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
      input.dispatchEvent(new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, given));
    }"""
    files = [tmp_path / f"{seed}.png" for seed in range(4)]
    for seed, file in enumerate(files):
        Image.fromarray(picture(9, 9, seed)).save(file)
    with serving(shared_vision("qwen3_vl"), context=128) as (address, _):
        visit(page, address)
        with page.expect_file_chooser() as chooser:
            page.click("#attach")
        chooser.value.set_files(files[:2])
        page.click("[aria-label='Remove image 2']")
        for count, (kind, file) in enumerate(zip(("paste", "drop"), files[2:], strict=True), 2):
            page.evaluate(hand_over, [kind, list(file.read_bytes()), "image/png"])
            expect(page.locator("#attached img")).to_have_count(count)
        page.evaluate(hand_over, ["drop", [1], "text/plain"])
        expect(page.locator("#status")).to_have_text("<b>.png is not an image.")
        visit(page, address)  # they wait through a reload
        with page.expect_request("**/chat/completions") as sent:
            ask(page, "What?")
        *images, text = sent.value.post_data_json["messages"][0]["content"]
        contents = [base64.b64decode(i["image_url"]["url"].partition(",")[2]) for i in images]
        assert contents == [files[n].read_bytes() for n in (0, 2, 3)] and text["text"] == "What?"
        assert page.locator(".user img").count() == 3 and not page.locator("#attached img").count()
        assert page.evaluate("document.querySelector('.user img').naturalWidth") == 9
        page.click("#new-chat")
        page.evaluate(hand_over, ["paste", [1], "image/png"])
        expect(page.locator("#attached img")).to_have_count(1)
        assert ask(page, "Broken?") == []
        expect(page.locator("#status")).to_contain_text("damaged")
        expect(page.locator("#attached img")).to_have_count(1)


def start_chromium(program):
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or shutil.which("google-chrome")
    options.add_argument("--headless")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    return webdriver.Chrome(options, webdriver.ChromeService(program))


def start_firefox(program):
    (options := webdriver.FirefoxOptions()).add_argument("-headless")
    return webdriver.Firefox(options, webdriver.FirefoxService(program))


def start_webkit(program):
    return webdriver.WebKitGTK(webdriver.WebKitGTKOptions(), webdriver.WebKitGTKService(program))


DRIVERS = {
    "chromedriver": start_chromium,
    "geckodriver": start_firefox,
    "WebKitWebDriver": start_webkit,
}


class Tab:
    """The page under WebDriver, since Playwright cannot drive the system's Firefox or WebKit."""

    def __init__(self, driver):
        self.driver = driver

    def read(self, expression, *arguments):
        return self.driver.execute_script(f"return {expression}", *arguments)

    def until(self, condition, *arguments):
        try:
            WebDriverWait(self.driver, 60, 0.02).until(lambda _: self.read(condition, *arguments))
        except TimeoutException:
            pytest.fail(f"The page shows: {self.read('document.body.innerText')}")

    def find(self, name):
        return self.driver.find_element("id", name)

    def type(self, keys):
        """To whatever has the focus. A new line is the Enter key."""
        self.driver.switch_to.active_element.send_keys(keys.replace("\n", webdriver.Keys.ENTER))

    def wait_for(self, status, focus):
        self.until("document.getElementById('status').textContent.startsWith(arguments[0])", status)
        assert self.read("document.activeElement.id") == focus

    def wait_for_reply(self, text):
        last = "messages.lastChild?.querySelector('.answer')?.innerText"
        self.until(f"{last} === arguments[0] && !send.hidden", text)

    def show(self, replies):
        """Gives each reply's element. They come from storage, as they do after a reload."""
        self.until("!send.disabled")  # a page that is still starting would store its own
        saved = {"messages": [{"role": "assistant", "content": text} for text in replies]}
        store = "onpagehide = null, sessionStorage['keras-llm /'] = arguments[0]"
        self.read(store, json.dumps(saved | {"draft": "", "key": ""}))
        self.driver.refresh()
        self.until("!send.disabled")
        return self.driver.find_elements("class name", "answer")


@pytest.fixture(scope="module", params=DRIVERS)
def tab(request):
    name = request.param
    program = shutil.which(name) or shutil.which(name, path=Path(sys.prefix, name, "bin"))
    if name == "WebKitWebDriver" and not (program and "DISPLAY" in os.environ):
        pytest.skip(f"Needs {name}, and a display.")
    if not program or (name == "geckodriver" and not shutil.which("firefox")):
        lack(f"{name} and its browser")
    with DRIVERS[name](program) as driver:
        yield Tab(driver)


# Tags and their text, without what is only a matter of layout.
OUTLINE = """(function outline(node) {
  if (node.nodeType === Node.TEXT_NODE) return node.data.split(/\\s+/).filter(Boolean);
  if (node.matches("pre")) return ["<pre>", node.textContent];
  if (node.matches("br, button, figcaption")) return [];
  const inner = [...node.childNodes].flatMap(outline);
  if (node.matches("div, figure, li > p")) return inner;
  const align = node.align || node.getAttribute("style")?.replace("text-align:", "");
  const details = [node.href, node.title, node.start, align];
  return [`<${[node.localName, ...details.filter(Boolean)]}>`, ...inner, "</>"];
})"""


def test_replies_show_what_the_model_wrote(tab, either):
    tab.driver.get(either)
    answers = tab.show([*LITERAL, *ORDINARY, *MIXED])
    assert tab.read("arguments[0].map((a) => a.innerText)", answers[: len(LITERAL)]) == LITERAL
    standard = MarkdownIt("js-default", {"breaks": True})
    for text, answer in zip(ORDINARY, answers[len(LITERAL) : -len(MIXED)], strict=True):
        parsed = "new DOMParser().parseFromString(arguments[0], 'text/html').body.firstChild"
        expected = tab.read(f"{OUTLINE}({parsed})", f"<div>{standard.render(text)}</div>")
        assert tab.read(f"{OUTLINE}(arguments[0])", answer) == expected
    for (selector, texts), answer in zip(MIXED.values(), answers[-len(MIXED) :], strict=True):
        found = "[...arguments[0].querySelectorAll(arguments[1])].map((e) => e.textContent)"
        assert tab.read(found, answer, selector) == texts


def test_a_conversation_and_its_settings_last_through_a_reload(tab, either):
    tab.driver.get(either)
    tab.wait_for("Ready", focus="input")
    tab.type("hi")
    webdriver.ActionChains(tab.driver).double_click(tab.find("send")).perform()
    tab.wait_for_reply(REPLY)
    assert tab.read("!document.querySelector('.note') && document.activeElement === input")
    tab.read("input.value = '한'.repeat(300), composer.requestSubmit(), input.value = 'x'")
    tab.until("input.value.length === 302")
    chosen = {"temperature": "0.35", "top-k": "7"}
    for name, value in chosen.items():
        tab.find(name).clear()
        tab.find(name).send_keys(value)
    tab.driver.refresh()
    tab.wait_for("Ready", focus="input")
    tab.wait_for_reply(REPLY)
    assert tab.read("input.value.length") == 302
    assert {name: tab.find(name).get_property("value") for name in chosen} == chosen


def test_the_page_asks_for_a_key_whenever_it_needs_one(tab):
    first, second, said = "열쇠 🔑 à", "é", "2*3*4 __init__ 299792458."
    with (
        serving(speaking_model(), api_key=first) as (before, _),
        serving(speaking_model(), api_key=second) as (after, _),
        Relay(before) as relay,
        saying(said),
    ):

        def unlock(key):
            tab.read("key.value = arguments[0]", key)
            tab.driver.find_element("css selector", "#unlock button").click()

        tab.driver.get(relay.address)
        tab.wait_for("This server needs its API key.", focus="key")
        for wrong in ("a", "a\x01b", "틀린"):
            unlock(wrong)
            tab.wait_for("That key is wrong.", focus="key")
        tab.driver.refresh()
        tab.wait_for("That key is wrong.", focus="key")
        unlock(first)
        tab.wait_for("Ready", focus="input")
        tab.driver.refresh()
        tab.wait_for("Ready", focus="input")
        relay.target = after
        tab.type("hi\n")
        tab.wait_for("The server's key has changed.", focus="key")
        tab.type(f"{second}\n")
        tab.wait_for("Ready", focus="input")
        tab.type("\n")
        tab.wait_for_reply(said)
        assert tab.read("messages.firstChild.textContent") == "hi"
        assert not tab.find("key").is_displayed()


def test_a_lost_connection_is_called_one(tab):
    with (
        serving(speaking_model()) as (address, _),
        Relay(address) as relay,
        saying("a" * 900, pause=0.02),
    ):
        tab.driver.get(relay.address)
        tab.wait_for("Ready", focus="input")
        tab.type("hi\n")
        tab.until("document.querySelector('.answer p')")
        relay.target = None
        tab.wait_for("The connection was lost.", focus="input")
        assert re.fullmatch(
            r"a+\s*Cut short: the connection was lost", tab.read("messages.lastChild.innerText")
        )
        tab.type("again\n")
        tab.wait_for("The server does not answer.", focus="input")
        tab.find("retry").click()
        tab.wait_for("worker.js could not be downloaded. Check the connection", focus="input")
        relay.target = address
        tab.find("retry").send_keys(webdriver.Keys.ENTER)
        tab.wait_for("Ready", focus="input")
        for end in (tab.find("stop").click, tab.driver.refresh):
            tab.type("on\n")
            tab.until("send.hidden && messages.lastChild.querySelector('p')")
            end()
            tab.until("!send.hidden && !send.disabled && document.activeElement === input")
            assert tab.read("messages.lastChild.lastChild.textContent") == "Stopped"


def test_a_download_that_is_cut_is_not_blamed_on_the_model(tab, taught):
    with served(taught[1]) as (address, _), Relay(address) as relay:
        for limit in ((taught[1] / "model.onnx").stat().st_size // 2, 2**21):  # then the runtime
            relay.limit = limit
            tab.driver.get(relay.address)
            tab.wait_for("The connection was lost.", focus="input")
        relay.limit = math.inf
        tab.find("retry").click()
        tab.wait_for("Ready", focus="input")


def test_the_preview_answers_only_to_this_machines_names(taught):
    with served(taught[1]) as (address, _):
        for host, status in (("localhost", 200), ("elsewhere.example", 403)):
            connection = http.client.HTTPConnection(address.split("/")[2])
            connection.request("GET", "/web.json", headers={"Host": host})
            assert connection.getresponse().status == status
