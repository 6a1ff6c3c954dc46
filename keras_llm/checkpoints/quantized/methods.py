"""Which reader a config's `quantization_config` calls for."""

from keras_llm.architecture.parameters import weights
from keras_llm.checkpoints.quantized import compressed, gptq, mlx, mxfp4
from keras_llm.checkpoints.quantized.coded import Tensors
from keras_llm.families import ModelConfig
from keras_llm.quantization import MXFP4, Part
from keras_llm.quantization.formats import with_zeros
from keras_llm.utils.fields import Config

# What checks the settings, before any weights are downloaded, and what joins the tensors.
_READERS = {
    "gptq": (gptq.check_gptq, gptq.read_gptq),
    "awq": (gptq.check_awq, gptq.read_awq),
    "compressed-tensors": (compressed.check, compressed.read),
    "mlx": (mlx.check, mlx.read),
}
_AUTO_ROUND = {"auto_round:auto_gptq": "gptq", "auto_round:auto_awq": "awq"}


class Method:
    """How a checkpoint is quantized. What we cannot read is refused here.

    Attributes:
        name: None, if it is not.
        block: The rows and columns that share one FP8 scale.
    """

    def __init__(self, config: ModelConfig) -> None:
        fields = Config(config.fields)
        given = fields.section("quantization") or fields.section("quantization_config")
        self._config, self._settings = config, Config(given, {}, "quantization_config.")
        self.name = str(given.get("quant_method", "mlx")).lower() if given else None
        if self.name == "auto-round":
            self.name = _AUTO_ROUND[self._settings.choice("packing_format", _AUTO_ROUND)]
        if self.name in _READERS:
            _READERS[self.name][0](self._settings)
        elif self.name and self.name not in ("fp8", "mxfp4"):
            raise ValueError(
                f"quantization_config says that this checkpoint is quantized with {self.name}, "
                "which is not supported. Load the original, or one in GGUF, GPTQ, AWQ, "
                'compressed-tensors, MLX or FP8; quantize="q8" or "q4" shrinks the original.'
            )
        self.block = self._block(self._settings, "weight_block_size")
        if self.name == "compressed-tensors":
            blocks = (self._block(s, "block_structure") for s in compressed.schemes(self._settings))
            self.block = next(filter(None, blocks), None)

    @staticmethod
    def _block(settings: Config, name: str) -> tuple[int, ...] | None:
        if (block := settings.get(name)) is None:
            return None
        if not isinstance(block, list) or [type(n) is int and n > 0 for n in block] != [True, True]:
            settings.refuse(name, "two sizes")
        return tuple(block)

    def matrices(self, tensors: Tensors) -> Tensors:
        """With each quantized matrix as one tensor, under its usual name."""
        if self.name in _READERS:
            tensors = _READERS[self.name][1](dict(tensors), self._settings)
        return mlx.as_transformers_has_them(mxfp4.join_pairs(tensors), self._config)

    def least_quantization(self) -> dict[str, tuple[Part, ...]]:
        """The smallest formats that the config allows: a lower bound on the model's memory."""
        format, roles = with_zeros(4, 128), ["projection", "experts"]
        if self.name == "mxfp4":
            format, roles = MXFP4, ["experts"]
        elif self.name not in _READERS:
            return {}
        matrices = (weight for weight in weights(self._config.architecture) if weight.role in roles)
        return {weight.path: (Part(format, weight.matrix_shape[-2]),) for weight in matrices}
