"""Rounds each matrix in the order in which a forward pass meets them."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_llm.architecture import Weight
from keras_llm.backends import Tensor, backend, heap
from keras_llm.backends.cpu import panels
from keras_llm.calibration import statistics
from keras_llm.calibration.lockstep import Pass, PausedMatmul
from keras_llm.calibration.plan import Plan
from keras_llm.calibration.streaming import StreamedModel, as_rows, by_matrix, multiplied
from keras_llm.calibration.workspace import Workspace
from keras_llm.checkpoints.gguf import blocks
from keras_llm.checkpoints.gguf.imatrix import Squares
from keras_llm.checkpoints.gguf.table import Piece
from keras_llm.layers.context import ForwardContext, call_in
from keras_llm.layers.storage.quantized import refuse_damaged
from keras_llm.quantization import Format, QuantizedRows

# (which of a stack, rows in floats with their inputs in the file's order, a format) -> rounded
Round = Callable[[int, np.ndarray, Format], QuantizedRows]
_ROWS_IN_A_PASS = 4
_BAND = 2**24  # weights that are rounded at a time
_FEWEST_TOKENS = 16  # of an expert, to learn anything from


@dataclass
class Rounder:
    """Quantizes each matrix to its planned format, saves it, and then calls `done`."""

    model: StreamedModel
    plan: Plan
    workspace: Workspace
    done: Callable[[], object]

    def with_feedback(self, rows: np.ndarray) -> None:
        """Two sets of passes run side by side: the original model's, and the rounded one's."""
        batches = np.split(rows, range(_ROWS_IN_A_PASS, len(rows), _ROWS_IN_A_PASS)) * 2
        first, saved = self.workspace.streams(len(batches))
        streams = [_Stream(first, x) for x in saved]
        borrowed = (block.borrows_from for block in self.model.decoder.architecture.blocks)
        last = min((index for index in borrowed if index is not None), default=math.inf)
        with ExitStack() as stack:
            passes = [
                stack.enter_context(closing(Pass(functools.partial(self._forward, *each))))
                for each in zip(batches, streams, strict=True)
            ]
            while passes[0].stop:
                if first < streams[0].block <= last:  # later, keys would have to be saved too
                    first = streams[0].block
                    self.workspace.save_streams(first, [backend.to_numpy(s.x) for s in streams])
                if not self._step(passes[: len(passes) // 2], passes[len(passes) // 2 :]):
                    break

    def _forward(self, ids: np.ndarray, stream: "_Stream") -> None:
        with backend.no_gradients():
            self.model.logits(self.model.hidden(ids, stream.run))

    def _step(self, exact: list[Pass], ours: list[Pass]) -> bool:
        """Round the matrix that they wait for, and give them its products. False at the head."""
        weight = _stops(ours)[0].weight
        if not self.workspace.has(weight):
            originals = _stops(exact)
            self._round(weight, self._by_feedback(weight, originals, _stops(ours)), originals)
            del originals
            heap.trim()
        if weight.role == "head":
            return False
        for each in exact:
            each.resume(self.model.exactly(*_stops([each])[0]))
        heap.trim()  # each pass's thread has freed memory of its own
        product = self._product(weight)
        for each in ours:
            each.resume(multiplied(product, *_stops([each])[0][1:]))
        heap.trim()
        return True

    def by_importance(self, importance: Mapping[str, np.ndarray]) -> None:
        """Round the remaining matrices to nearest, weighted by `importance` [matrices, inputs]."""
        for weight in self.model.matrices.values():
            if not self.workspace.has(weight):
                self._round(weight, functools.partial(_nearest, importance.get(weight.path)))

    def _by_feedback(
        self, weight: Weight, exact: list[PausedMatmul], ours: list[PausedMatmul]
    ) -> Round:
        columns = self.plan.pieces[weight.path][0].columns
        (*stack, outputs, inputs), plain = weight.matrix_shape, self.plan.plain.get(weight.path, 0)
        # The two models choose other experts. And a tied head has to stay the embedding.
        corrects = not stack and not weight.path.endswith(".embeddings")

        @functools.lru_cache(maxsize=1)
        def prepared(index: int) -> Any:
            rows = list(_inputs(ours, index, columns))
            if sum(map(len, rows)) < _FEWEST_TOKENS:
                return None
            feedback, order = statistics.feedback_for(rows, plain)
            originals = list(_inputs(exact, index, columns)) if corrects else None
            mixing = None  # of all the columns, where that is less work than each band's own
            if originals and inputs <= outputs:
                mixing = feedback.correction(statistics.drift(rows, originals, None)[order])
            return feedback, order, rows, originals, mixing

        def round_rows(index: int, matrix: np.ndarray, format: Format) -> QuantizedRows:
            if not (known := prepared(index)):
                return panels.quantize(matrix, format)
            feedback, order, rows, originals, mixing = known
            weights = np.ascontiguousarray(matrix.T[order])
            if mixing is not None:
                weights += mixing @ matrix.T
            elif originals:
                weights += feedback.correction(statistics.drift(rows, originals, matrix)[order])
            return feedback.quantize(weights, order, format, panels.quantize)

        return round_rows

    def _round(self, weight: Weight, how: Round, originals: Sequence[PausedMatmul] = ()) -> None:
        pieces, count = self.plan.pieces[weight.path], math.prod(weight.matrix_shape[:-2])
        each = [[self._tensor(weight, p, index, how) for p in pieces] for index in range(count)]
        squares = _squares(originals, count, pieces[0].columns) if originals else None
        self.workspace.save(weight, [np.stack(own) for own in zip(*each, strict=True)], squares)
        self.done()

    def _tensor(self, weight: Weight, piece: Piece, index: int, how: Round) -> np.ndarray:
        """One matrix of it, in GGUF's blocks."""
        format, (*_, outputs, inputs) = self.plan.formats[piece.name], weight.matrix_shape
        if kept := self.plan.kept(weight, self.model.checkpoint):
            return blocks.to_blocks([a[piece.rows] for a in kept.read(index, 0, outputs)], format)
        read, bands, step = self.model.checkpoint.row_reader(weight), [], max(_BAND // inputs, 1)
        for rows in np.split(piece.rows + index * outputs, range(step, len(piece.rows), step)):
            matrix = read(rows.min(), rows.max() + 1).take(rows - rows.min(), 0).astype("float32")
            matrix = matrix if piece.columns is None else matrix[:, piece.columns]
            rounded = how(index, matrix, format)
            refuse_damaged(rounded[1:], weight.path, format)
            bands.append(blocks.to_blocks(rounded, format))
        return np.concatenate(bands)

    def _product(self, weight: Weight) -> Callable[[int, np.ndarray], np.ndarray]:
        """On the kernels, so that later matrices also learn of how those round their inputs."""
        pieces, stored = self.plan.pieces[weight.path], self.workspace.tensors(weight)
        formats = [self.plan.formats[piece.name] for piece in pieces]
        laid_out = [
            panels.to_panels(blocks.from_blocks(own.reshape(*own.shape[:2], -1), format))
            for own, format in zip(stored, formats, strict=True)
        ]
        places = np.argsort(np.concatenate([piece.rows for piece in pieces]))

        def product(index: int, x: np.ndarray) -> np.ndarray:
            x = x if pieces[0].columns is None else x[:, pieces[0].columns]
            ys = [
                panels.multiply(x, format, [array[index] for array in arrays])[:, : len(piece.rows)]
                for piece, format, arrays in zip(pieces, formats, laid_out, strict=True)
            ]
            y = np.hstack(ys) if ys[1:] else ys[0]
            return y if (np.diff(places) == 1).all() else y.take(places, axis=1)

        return product


@dataclass
class _Stream:
    """The latest block that a pass has entered, and its input. A resumed pass skips to there."""

    block: int
    x: Tensor
    _calls: int = 0

    def run(self, context: ForwardContext, layer: keras.Layer, x: Tensor) -> Tensor:
        index, self._calls = self._calls, self._calls + 1
        if index < self.block:
            return x
        if index == self.block and self.x is not None:
            x = ops.convert_to_tensor(self.x)
        self.block, self.x = index, x
        return call_in(context, layer, x)


def _stops(passes: list[Pass]) -> list[PausedMatmul]:
    return [each.stop for each in passes if each.stop]


def _inputs(
    stops: Sequence[PausedMatmul], index: int, columns: np.ndarray | None
) -> Iterator[np.ndarray]:
    """Of one matrix of a stack, from each pass that has any."""
    for stop in stops:
        if own := dict(by_matrix(stop.owners)).get(index):
            yield as_rows(stop.x)[own] if columns is None else as_rows(stop.x)[own][:, columns]


def _squares(stops: Sequence[PausedMatmul], count: int, columns: np.ndarray | None) -> Squares:
    squares = Squares(np.zeros((count, stops[0].x.shape[-1])), np.zeros(count))
    for index in range(count):
        for rows in _inputs(stops, index, columns):
            squares.sums[index] += np.einsum("ti,ti->i", rows, rows)
            squares.counts[index] += len(rows)
    return squares


def _nearest(
    importance: np.ndarray | None, index: int, matrix: np.ndarray, format: Format
) -> QuantizedRows:
    return panels.quantize(matrix, format, None if importance is None else importance[index])
