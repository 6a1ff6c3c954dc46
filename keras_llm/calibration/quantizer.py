"""`keras_llm.quantize`, step by step."""

import contextlib
import gc
import hashlib
import json
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from keras_llm.architecture.parameters import count_parameters
from keras_llm.backends import heap
from keras_llm.calibration import comparing, texts, widths
from keras_llm.calibration.plan import Plan
from keras_llm.calibration.rounding import Rounder
from keras_llm.calibration.sensitivity import SensitivityEstimator
from keras_llm.calibration.streaming import StreamedModel
from keras_llm.calibration.workspace import Workspace, workspace_for
from keras_llm.checkpoints.gguf import blocks
from keras_llm.checkpoints.gguf.imatrix import imatrix_named, read_imatrix, write_imatrix
from keras_llm.checkpoints.gguf.mmproj.reader import name_for
from keras_llm.checkpoints.opening import (
    is_keras_or_adapter,
    open_checkpoint,
    open_source,
    paths_read,
)
from keras_llm.data.datafiles import Data, gathered
from keras_llm.data.layouts import checked_columns
from keras_llm.models import CausalLM
from keras_llm.models.changes import quantizing
from keras_llm.models.decoder import decoder_of
from keras_llm.models.io.filling import DEQUANTIZED
from keras_llm.models.io.gguf_files import GgufFile
from keras_llm.models.io.gguf_tower import plan_mmproj
from keras_llm.models.io.loading import take_text_settings
from keras_llm.models.io.tower import find_tower
from keras_llm.models.placement import AS_STORED
from keras_llm.quantization import BY_NAME, ROUNDED, Format
from keras_llm.utils.fields import Config
from keras_llm.utils.files import source_digest
from keras_llm.utils.links import place_of
from keras_llm.utils.progress import progress_bar

PathLike = str | os.PathLike[str]
TYPES = {blocks.TYPE_OF[format]: format for format in ROUNDED if format.scales}
_TOKENS, _SURVEYED = 16_384, 2048


@dataclass(frozen=True)
class QuantizedFile:
    """What `quantize` wrote.

    Attributes:
        path: The file.
        bytes: Its size.
        bits: Of its tensors, for each parameter.
        types: GGUF's type for each large tensor, by its name.
        kl_divergence: From the source, in nats for a token, on text that it did not calibrate on.
        top1_agreement: The share of those tokens at which both find the same one likeliest.
        tokens: How many those were.
    """

    path: Path
    bytes: int
    bits: float
    types: dict[str, str]
    kl_divergence: float
    top1_agreement: float
    tokens: int

    def summary(self) -> str:
        """A few lines for a person."""
        counts = ", ".join(f"{n} {name}" for name, n in Counter(self.types.values()).most_common())
        return (
            f"Wrote {self.path}: {self.bytes / 1e6:,.1f} MB, {self.bits:.2f} bits a weight.\n"
            f"Its tensors: {counts}.\n"
            f"On {self.tokens:,} tokens that it did not calibrate on, the KL divergence is "
            f"{self.kl_divergence:.4f}, and top-1 agreement {self.top1_agreement:.1%}."
        )


def quantize(
    source: CausalLM | PathLike,
    output: PathLike,
    bits: float | None = None,
    calibration: Data | None = None,
    *,
    gigabytes: float | None = None,
    max_tokens: int = _TOKENS,
    types: Sequence[str] | None = None,
    save_imatrix: PathLike | None = None,
    columns: Mapping[str, str] | None = None,
    strict: bool = True,
    overwrite: bool = False,
    revision: str | None = None,
    token: str | bool | None = None,
    verbose: bool = True,
) -> QuantizedFile:
    """Write the most faithful GGUF file that fits a budget. The same call resumes a stopped one.

    Args:
        source: A model that is not quantized, or what `from_pretrained` takes.
        output: A name that ends in `.gguf`.
        bits: The most for each parameter, on average. The default is 4.5.
        calibration: Texts or conversations, as for `finetune`; or an importance matrix of
            llama.cpp's, which is quicker and less faithful. By default the model writes its own.
        gigabytes: In place of `bits`, the most that the whole file may take.
        max_tokens: The most to calibrate on. Time and memory grow with them.
        types: The GGUF types to choose among, such as `["Q4_K", "Q6_K"]`. The default is all.
        save_imatrix: Where to write an importance matrix too, for `llama-quantize`.
        columns: The data's names for our columns.
        strict: As for `save_gguf`.
        overwrite: Replace files that exist.
        revision: A branch, tag or commit on the Hub.
        token: A Hub access token.
        verbose: Show the progress, and the result.

    Returns:
        A `QuantizedFile`.

    Example:
        >>> made = keras_llm.quantize(model, "small.gguf", bits=6, max_tokens=256, verbose=False)
    """
    given = Config({"bits": bits, "gigabytes": gigabytes, "max_tokens": max_tokens})
    bits, gigabytes = given.optional_number("bits"), given.optional_number("gigabytes")
    tokens, allowed = given.count("max_tokens", least=32), _formats(types)
    if bits and gigabytes:
        raise ValueError("Give bits or gigabytes, and not both.")
    imatrix = imatrix_named(calibration)
    if imatrix and save_imatrix:
        raise ValueError("save_imatrix needs text to calibrate on, and not an importance matrix.")
    path, *extra = (Path(each).expanduser() for each in (output, save_imatrix) if each is not None)
    _check_outputs([path, *extra], [*paths_read(source), *filter(None, [imatrix])], overwrite)
    sums = read_imatrix(imatrix) if imatrix else {}

    with contextlib.ExitStack() as stack:
        data = None if imatrix or calibration is None else calibration
        data = None if data is None else stack.enter_context(gathered(data, verbose=verbose))
        model = stack.enter_context(_streamed(source, revision, token, path))
        if model.decoder.vision:
            _check_outputs([path.with_name(name_for(path.name))], [], overwrite)
        plan = Plan(model, GgufFile(model.decoder, path, strict), allowed)
        budget = plan.budget(bits, gigabytes)
        importance = plan.importance_from(sums, str(imatrix)) if imatrix else {}
        tokenizer, context = model.decoder.required_tokenizer(), model.decoder.architecture.context
        rows = None
        if data is not None:
            rows = texts.from_data(data, checked_columns(columns), tokenizer, tokens, context)
            if max(each.max() for each in rows) >= model.decoder.architecture.vocab_size:
                raise ValueError("The data has a token that is outside the vocabulary.")
        identity = _identity(model, [budget, tokens, allowed], [*(rows or ()), *sums.values()])
        workspace = stack.enter_context(workspace_for(path, identity))
        if workspace.is_resumed and verbose:
            print(f"Going on with the stopped run in {path}.partial.", file=sys.stderr)

        rows = rows or _own_rows(
            model, workspace, min(tokens, _SURVEYED) if sums else tokens, verbose
        )
        _choose_types(plan, workspace, rows.calibration, budget, verbose)
        _round(plan, workspace, None if sums else rows.calibration, importance, verbose)
        tensors = plan.tensors(lambda w, index: workspace.tensors(w)[index])
        embedding = model.checkpoint.row_reader(model.decoder.table()[0])
        plan.file.write(tensors, plan_mmproj(model.decoder, in_q8=True, embedding=embedding))
        for file in extra:
            own = ((w, workspace.squares(w)) for w in model.matrices.values())
            squares = {p.name: found for w, found in own if found for p in plan.pieces[w.path]}
            write_imatrix(file, squares, *rows.calibration.shape)
        size = sum(widths.tensor_bytes(tensor.shape, tensor.format) for tensor in tensors)
        with _streamed(path, None, None, path) as written:
            judged = comparing.compare(model, written, rows.judged)
    average = 8 * size / count_parameters(model.decoder.architecture)
    chosen = {name: blocks.TYPE_OF[format] for name, format in plan.formats.items()}
    result = QuantizedFile(path, path.stat().st_size, average, chosen, *judged, rows.judged.size)
    if verbose:
        print(result.summary(), file=sys.stderr)
    return result


def _formats(types: Sequence[str] | None) -> list[Format]:
    names = [str(name).upper() for name in ([types] if isinstance(types, str) else types or TYPES)]
    if unknown := [name for name in names if name not in TYPES]:
        raise ValueError(f"{unknown[0]} is not a type to round to. These are: {', '.join(TYPES)}.")
    return [format for name, format in TYPES.items() if name in names]


def _check_outputs(outputs: list[Path], inputs: list[Path], overwrite: bool) -> None:
    for index, path in enumerate(outputs):
        if path.suffix != ".gguf":
            raise ValueError(f"{path.name} needs the ending .gguf.")
        if place_of(path) in map(place_of, inputs + outputs[:index]):
            raise ValueError(
                f"{path} is named twice, and would be replaced. Choose another output."
            )
        if path.is_dir() or (path.exists() and not overwrite):
            raise FileExistsError(f"{path} exists. Choose another name, or pass --overwrite.")


@contextlib.contextmanager
def _streamed(
    name: CausalLM | PathLike, revision: str | None, token: str | bool | None, output: Path
) -> Iterator[StreamedModel]:
    """Open a model for streaming. One in memory, `.keras` or an adapter is saved first."""
    with contextlib.ExitStack() as stack:
        if not isinstance(name, CausalLM) and is_keras_or_adapter(name, revision, token):
            name = CausalLM.from_pretrained(name, AS_STORED, revision, token=token)
        if isinstance(name, CausalLM):
            quantizing.refuse_twice(decoder_of(name), "this")
            output.parent.mkdir(parents=True, exist_ok=True)
            folder = stack.enter_context(tempfile.TemporaryDirectory(dir=output.parent))
            name.save_pretrained(folder)
            name, revision = folder, None
        source = open_source(name, revision, token)
        model = StreamedModel(open_checkpoint(source, source.config()))
        take_text_settings(model.decoder, source.tokenizer(), source.generation_config())
        find_tower(model.decoder, source, model.checkpoint, DEQUANTIZED)
        yield model


def _identity(model: StreamedModel, settings: list[Any], arrays: list[np.ndarray]) -> str:
    told = [model.decoder.config.fields, settings, source_digest()]
    digest = hashlib.sha256(json.dumps(told, default=repr).encode())
    for path in sorted(model.checkpoint.files()):  # by content, since they may be a new copy
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    for array in arrays:
        digest.update(array.tobytes())
    return digest.hexdigest()


def _own_rows(model: StreamedModel, workspace: Workspace, tokens: int, verbose: bool) -> texts.Rows:
    if not (saved := workspace.read("rows")):
        if verbose:
            print("The model writes some text to calibrate on.", file=sys.stderr)
        tokenizer, context = model.decoder.required_tokenizer(), model.decoder.architecture.context
        saved = texts.written_by(model.checkpoint, tokenizer, tokens, context, verbose)._asdict()
        workspace.write("rows", **saved)
        gc.collect()  # the model that wrote them
        heap.trim()
    return texts.Rows(**saved)


def _choose_types(
    plan: Plan, workspace: Workspace, rows: np.ndarray, budget: int, verbose: bool
) -> None:
    if not (saved := workspace.read("types")):
        survey, rows = SensitivityEstimator(plan.model), rows[: max(_SURVEYED // rows.shape[1], 1)]
        with progress_bar(verbose, len(rows), "row", desc="Measuring harm") as bar:
            for row in rows:
                survey.add(row[None])
                heap.trim()
                bar.update()
        plan.choose(survey.result(), budget)
        gc.collect()  # the gradients' graphs
        names = {name: format.name for name, format in plan.formats.items()}
        workspace.write("types", **(saved := {"json": np.array(json.dumps([names, plan.plain]))}))
    names, plan.plain = json.loads(str(saved["json"]))
    plan.formats = {name: BY_NAME[format] for name, format in names.items()}


def _round(
    plan: Plan,
    workspace: Workspace,
    rows: np.ndarray | None,
    importance: Mapping[str, np.ndarray],
    verbose: bool,
) -> None:
    left = [weight for weight in plan.model.matrices.values() if not workspace.has(weight)]
    count = len(plan.model.matrices)
    with progress_bar(verbose, count, "matrix", desc="Rounding", initial=count - len(left)) as bar:
        rounder = Rounder(plan.model, plan, workspace, bar.update)
        if rows is not None:
            rounder.with_feedback(rows)
        rounder.by_importance(importance)
