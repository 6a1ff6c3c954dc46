"""The static chat page: its files, and a manifest that names the model's by their content."""

from __future__ import annotations

import hashlib
import shutil
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keras_llm.architecture.parameters import count_parameters
from keras_llm.export.interface import cache_arrays
from keras_llm.text.control import TRUSTED_ROLES
from keras_llm.text.tokenizer import codec_of
from keras_llm.utils.files import peek_json, read_optional_json, write_json

if TYPE_CHECKING:  # `preview` needs no Keras
    from keras_llm.models.decoder import Decoder

CDN = "https://cdn.jsdelivr.net/npm"
MANIFEST = "web.json"
# Each package's version, and the files that the page loads from it.
LIBRARIES = {
    "onnxruntime-web": (
        "1.31.1",
        ["ort.wasm.min.mjs", "ort-wasm-simd-threaded.mjs", "ort-wasm-simd-threaded.wasm"],
    ),
    "@huggingface/tokenizers": ("0.2.0", ["tokenizers.min.mjs"]),
    "@huggingface/jinja": ("0.5.13", ["index.js"]),
}
# The server's page has these too.
SHARED_FILES = (
    *("index.html", "style.css", "chat.js", "conversation.js"),
    *("markdown.js", "inline.js", "make.js", "get.js", "attachments.js"),
)
_OWN = (*SHARED_FILES, "worker.js", "download.js", "decoder.js")
_FIRST_RELEASED = ("index.html", "style.css", "chat.js", "worker.js", "download.js", "decoder.js")
LARGEST_MODEL = 19 * 10**8  # WebAssembly has 4 GiB, and holds a model twice while it loads
LONGEST_CONTEXT = 4096  # beyond it, the cache would not fit beside the model


def check_model(decoder: Decoder, int8: bool) -> None:
    if decoder.tokenizer is None:
        raise ValueError("A chat page needs a tokenizer, and this model has none.")
    if (size := count_parameters(decoder.architecture) * (1 if int8 else 4)) > LARGEST_MODEL:
        raise ValueError(
            f"This model takes {size / 1e9:.1f} GB, and a browser loads at most "
            f"{LARGEST_MODEL / 1e9} GB. Use {'' if int8 else '--int8 or '}a smaller model."
        )


def check_libraries(node_modules: Path) -> None:
    for package, (version, _) in LIBRARIES.items():
        if read_optional_json(node_modules / package / "package.json").get("version") != version:
            wanted = " ".join(f"{name}@{pinned}" for name, (pinned, _) in LIBRARIES.items())
            raise FileNotFoundError(
                f"{node_modules} does not have {package} {version}. Run `npm install {wanted}`."
            )


def write(decoder: Decoder, folder: Path, node_modules: Path | None) -> None:
    """`folder` holds the model and its tokenizer already."""
    assert decoder.tokenizer
    for name in _OWN:
        (folder / name).write_bytes((resources.files(__package__) / "web" / name).read_bytes())
    architecture, options = decoder.architecture, decoder.generation_options({}, 1024)
    manifest = {
        "name": Path(decoder.provenance.source or "").name or decoder.config.family.name,
        "files": {name: _describe(folder / name) for name in ("model.onnx", "tokenizer.json")},
        "page": {name: _describe(folder / name) for name in _OWN},
        "libraries": _libraries(folder, node_modules),
        "cache": [
            {"input": array.input, "output": array.output, "shape": array.shape(1, 0)}
            for array in cache_arrays(architecture)
        ],
        "context": min(architecture.steady_context, LONGEST_CONTEXT),
        "template": decoder.tokenizer.chat_template,
        "specialTokens": codec_of(decoder.tokenizer).named_tokens(),
        "controls": _controls(decoder),
        "stopIds": sorted(options.stop_token_ids),
        "forbidden": options.rules.forbidden() if options.rules else [],
        "temperature": options.temperature,
        "topK": options.top_k,
    }
    write_json(folder / MANIFEST, manifest)


def _controls(decoder: Decoder) -> dict[str, Any]:
    """What a message may not hold, and which special tokens a reply leaves out."""
    assert decoder.tokenizer
    template = decoder.tokenizer.chat_template
    controls = codec_of(decoder.tokenizer).controls(template or "")
    shown = codec_of(decoder.tokenizer).markers(decoder.end_ids()) if template else set()
    return {
        "typed": controls.typed.texts,
        "frame": controls.frame.texts,
        "trustedRoles": TRUSTED_ROLES,
        "skippedIds": sorted(codec_of(decoder.tokenizer).special_tokens.keys() - shown),
    }


def files_of(folder: Path) -> list[Path]:
    """The files of an earlier chat page in `folder`, except any that were edited since."""
    manifest = peek_json(folder / MANIFEST)
    if not manifest.keys() >= {"files", "libraries", "cache"}:
        return []
    written = manifest.get("page") or {}  # the first release did not record them
    names = _OWN if written else _FIRST_RELEASED
    present = [folder / name for name in names if (folder / name).is_file()]
    own = [path for path in present if not written or written.get(path.name) == _describe(path)]
    copies = [p for p in folder.glob("lib-*") if f"./{p.name}" in manifest["libraries"].values()]
    return [folder / MANIFEST, *own, *copies]


def _describe(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return {"sha256": digest, "size": path.stat().st_size}


def _libraries(folder: Path, node_modules: Path | None) -> dict[str, str]:
    """Each file's address. It has the version in it, so a browser may keep the file for ever."""
    addresses = {}
    for package, (version, names) in LIBRARIES.items():
        for path in names:
            addresses[name := Path(path).name] = f"{CDN}/{package}@{version}/dist/{path}"
            if node_modules:
                addresses[name] = f"./lib-{version}-{name}"
                shutil.copyfile(node_modules / package / "dist" / path, folder / addresses[name])
    return addresses
