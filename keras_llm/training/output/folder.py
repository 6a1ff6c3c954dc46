"""The output folder of a run: what in it is the run's, and when that may be replaced."""

from __future__ import annotations

import contextlib
import functools
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from keras_llm.backends import backend
from keras_llm.checkpoints import adapters
from keras_llm.checkpoints.tensors import SINGLE
from keras_llm.checkpoints.writer import checkpoint_files
from keras_llm.data import token_files
from keras_llm.data.folders import is_log
from keras_llm.models.causal_lm import CausalLM
from keras_llm.models.changes.quantizing import mode_of
from keras_llm.models.changes.replacing import replaced_paths
from keras_llm.models.decoder import Decoder
from keras_llm.models.io import saving
from keras_llm.text.tokenizer import tokenizer_files
from keras_llm.training.output import state
from keras_llm.training.output.identity import Identity
from keras_llm.utils.files import peek_json, read_json, write_json
from keras_llm.utils.outputs import Inputs, Output, claimed, recover, staged
from keras_llm.utils.swap import files_in

_STATE = "checkpoint/state.safetensors"
_UNFINISHED = "checkpoint/run.json"  # there from before the first step until the model is written
_TOKENS = tuple(f"checkpoint/{name}" for name in token_files.FILES)
_RECORD = ("log.csv", "loss.png")
_ASIDE, _KERAS = "unfinished-run", "model.keras"


@contextlib.contextmanager
def open_run_folder(
    folder: Path | None, inputs: Inputs, resume: bool, overwrite: bool
) -> Iterator[RunFolder]:
    """The first process holds the folder for the whole run. The others only read it.

    A run without one keeps only its tokens, in a temporary folder.
    """
    if resume and overwrite:
        raise ValueError("Choose one of --resume and --overwrite.")
    if folder is None:
        if resume:
            raise ValueError("resume needs the output of the run that is to go on.")
        with tempfile.TemporaryDirectory() as scratch:
            yield RunFolder(Path(scratch), None, False, False)
        return
    with claimed(folder, inputs) if backend.is_first_process() else contextlib.nullcontext() as own:
        yield RunFolder(folder, own, resume, overwrite)


class RunFolder:
    """The model lies in it, and the rest in subfolders.

    Attributes:
        work: Where the run writes: the folder, or a subfolder while it holds an earlier result.
        writes: False without an output, and in all processes but the first.
    """

    def __init__(self, folder: Path, output: Output | None, resume: bool, overwrite: bool) -> None:
        self.folder, self._output, self._resume, self._overwrite = folder, output, resume, overwrite
        self.writes, aside = bool(output), folder / _ASIDE
        for base in (folder, aside) if output else ():
            for part in ("", "best", "checkpoint"):
                recover(base / part)
        replacing = (aside / _UNFINISHED).is_file() and (resume or overwrite)
        self.work = aside if replacing or (overwrite and _results(folder)) else folder
        self.checkpoint = self.work / _STATE
        if output:
            self._check_free()

    def _check_free(self) -> None:
        saving.refuse_adapter_in(self.folder)
        if self.work != self.folder:
            ours = {*_run_files(self.work), *(self.work / name for name in _TOKENS)}
            if any(self.work / name not in ours for name in files_in(self.work)):
                raise FileExistsError(f"{self.work} holds other files than a run's. Move it away.")
        if self._overwrite or (self.work / _UNFINISHED).is_file():
            return
        if not self._resume and any(name not in _TOKENS for name in files_in(self.folder)):
            raise FileExistsError(
                f"{self.folder} is not empty. Choose another, or pass --resume or --overwrite."
            )
        kept = _results(self.folder) or (self.folder / "config.json").exists()
        if kept and not self.checkpoint.exists():
            raise FileExistsError(
                f"{self.folder} holds a model or a result, and no run to resume. Choose another, "
                "or pass --overwrite."
            )

    def check_writable(self, decoder: Decoder, lora: bool) -> None:
        """Check before training that the final save would replace no input or foreign file."""
        if not self._output:
            return
        names = [
            _KERAS if replaced_paths(decoder) else SINGLE,
            *[f"adapter/{name}" for name in (adapters.CONFIG, adapters.WEIGHTS) if lora],
        ]
        with self._output.draft() as new:
            for folder in (new, new / "best"):
                _touch(folder, names)
                saving.write_description(decoder, folder, decoder.policy.variable_dtype)
                _touch(folder, list(decoder.vision.files) if decoder.vision else [])
                if lora:
                    saving.write_text_settings(decoder, folder / "adapter")
            _touch(new, [_STATE, _UNFINISHED, *_TOKENS, *_RECORD])
            self._output.changes(new, _run_files)

    @functools.cached_property
    def saved(self) -> state.Progress | None:
        """The run to go on with, if there is one that has anything to lose."""
        if self._overwrite:
            return None
        if self.checkpoint.exists():
            state.check_whole(self.checkpoint)
            return state.read_progress(self.checkpoint)
        if self._output and checkpoint_files(self.work / "best"):
            return state.Progress(read_json(self.work / _UNFINISHED))
        return None

    def saved_identity(self) -> Identity:
        return self.saved.identity if self.saved else {}

    def other_run(self, difference: str) -> Exception:
        advice = "Resume with the same model, data and settings, or start anew with --overwrite."
        if self._resume:
            return ValueError(f"{self.work} is of another run: its {difference}. {advice}")
        return FileExistsError(
            f"{self.folder} holds another run: its {difference}. Choose another folder, or pass "
            "--resume or --overwrite."
        )

    def begin(self, identity: Identity) -> None:
        """Start from the first step, in place of an attempt that did not finish."""

        def attempt(work: Path) -> list[Path]:
            kept = [work / name for name in _TOKENS]
            kept += tokenizer_files(work) if work == self.folder else []
            return [path for path in _run_files(work) if path not in kept]

        if self._output:
            with staged(self.work, attempt, part="run") as new:
                _touch(new, [_UNFINISHED])
                write_json(new / _UNFINISHED, identity)

    def write_best(self, decoder: Decoder) -> None:
        """Of a quantized model only the adapter, since the floats are several times its size."""
        self.write_model(decoder, "best", merged=not mode_of(decoder))

    def write_model(self, decoder: Decoder, name: str = "", merged: bool = True) -> None:
        """With the adapters that are being trained, both merged and alone."""
        if not backend.from_each_process(self.writes)[0]:  # the others help it to gather weights
            return
        adapted, is_own = bool(decoder.lora_layers()), bool(replaced_paths(decoder))
        with contextlib.ExitStack() as stack:
            new = alone = None
            if self._output:
                owned = functools.partial(_model_files, lora=adapted, whole=is_own)
                new = stack.enter_context(staged(self.work / name, owned, part="run"))
            if is_own:  # only Keras' own format holds such a layer
                model = next(m for m in decoder.models() if isinstance(m, CausalLM))
                return model.save((new or self.work) / _KERAS)  # the first process alone writes
            if merged:  # a shard is held in memory, which a quantized model may be short of
                saving.write_pretrained(decoder, new, None, 0.25 if mode_of(decoder) else 2.0)
            if adapted:
                if new:
                    (alone := new / "adapter").mkdir()
                saving.write_adapter(decoder, alone)

    def finish(self, decoder: Decoder) -> None:
        self.write_model(decoder)
        if self._output:
            if self.work != self.folder:
                self._output.adopt(self.work, _run_files)
                shutil.rmtree(self.work, ignore_errors=True)
            (self.folder / _UNFINISHED).unlink(missing_ok=True)


def _touch(folder: Path, names: list[str]) -> None:
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"\0")


def _model_files(folder: Path, lora: bool, whole: bool = False) -> list[Path]:
    alone = saving.files_of_adapter(folder / "adapter") if lora else []
    alone += [folder / _KERAS] if whole else []
    return [*checkpoint_files(folder), *tokenizer_files(folder), *alone]


def _run_files(folder: Path) -> list[Path]:
    """The files that a run wrote here. Of a folder that was never a run's, only its model."""
    begun = (folder / _UNFINISHED).is_file() or (folder / _STATE).is_file()
    logged = is_log(folder / "log.csv")
    names = [*_TOKENS] if begun or "digest" in peek_json(folder / _TOKENS[0]) else []
    if not begun and not logged:
        model = _model_files(folder, False) if checkpoint_files(folder) else []
        return [*model, *(folder / name for name in names)]
    names += [_STATE, _UNFINISHED, *(_RECORD if logged else _RECORD[1:])]
    lora = _used_lora(folder)
    names += [] if checkpoint_files(folder) else [_KERAS, f"best/{_KERAS}"]
    found = [*_model_files(folder, lora), *_model_files(folder / "best", lora)]
    found += _shard_files(folder)
    return [path for path in (*found, *(folder / name for name in names)) if path.is_file()]


def _shard_files(folder: Path) -> list[Path]:
    return [file for own in state.shard_folders(folder / _STATE) for file in own.iterdir()]


def _used_lora(folder: Path) -> bool:
    with contextlib.suppress(OSError, ValueError):
        identity = peek_json(folder / _UNFINISHED) or state.read_progress(folder / _STATE).identity
        return bool(identity.get("lora_rank"))
    # PEFT writes this field, and we do not.
    return "inference_mode" not in peek_json(folder / "adapter" / adapters.CONFIG)


def _results(folder: Path) -> list[Path]:
    """A run's files that are worth keeping. There are none before its first checkpoint."""
    spare = [*_TOKENS, _UNFINISHED]
    if (folder / _UNFINISHED).is_file() or (folder / _TOKENS[0]).is_file():
        spare += _RECORD
    trivial = {*(folder / name for name in spare), *tokenizer_files(folder), *_shard_files(folder)}
    return [path for path in _run_files(folder) if path not in trivial]
