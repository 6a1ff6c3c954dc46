"""Adds a family from outside the package."""

import inspect
import warnings
from collections.abc import Sequence

import keras

from keras_llm.architecture import Body
from keras_llm.families import FAMILIES, Family
from keras_llm.layers.base import DialledLayer, register
from keras_llm.layers.patches import OUR_KINDS
from keras_llm.models.building import LAYER_FOR
from keras_llm.models.causal_lm import CausalLM
from keras_llm.models.decoder import Decoder

_OWN_TYPES = {name for f in FAMILIES.values() for name in (f.model_type, f.wrapper)}
_OWN_DIALS = set(LAYER_FOR)


def register_family(family: Family, layers: Sequence[type[DialledLayer]] = ()) -> type[CausalLM]:
    """Make a `model_type` load, save, generate, train and be inspected.

    Args:
        family: Its name, its defaults and how its config is read. It replaces any earlier one
            of its `model_type`.
        layers: The layer for each kind of dials that keras_llm does not have.

    Returns:
        Its subclass of `CausalLM`.

    Example:
        >>> from keras_llm.families import Family, llama
        >>> mine = Family("Mine", "mine", "LlamaForCausalLM", llama.DEFAULTS, llama.FAMILY.read)
        >>> Mine = keras_llm.register_family(mine)
    """
    if not isinstance(family, Family) or not family.name.isidentifier():
        raise TypeError("Give a keras_llm.families.Family, whose name can be that of a class.")
    known = keras.saving.get_registered_object(f"keras_llm>{family.name}")
    if known and not issubclass(known, CausalLM):
        raise ValueError(f"keras_llm has {family.name} already. Choose another name.")
    # No error: a program that adds a family must still run once a release has that family too.
    if family.model_type in _OWN_TYPES:
        warnings.warn(f"This replaces keras_llm's own {family.model_type}.", stacklevel=2)
    for layer in layers:
        dials = getattr(layer, "dials_class", None)
        if not (isinstance(dials, type) and issubclass(dials, Body)) or dials in _OWN_DIALS:
            raise TypeError(f"{layer} needs a dials_class of its own, which derives from Body.")
    for layer in layers:
        if keras.saving.get_registered_name(layer) == layer.__name__:
            keras.saving.register_keras_serializable(family.name)(layer)
        LAYER_FOR[layer.dials_class] = layer
        OUR_KINDS.add(layer)
    FAMILIES[family.model_type] = family
    return family_class(family)


def family_class(family: Family) -> type[CausalLM]:
    """It adds nothing to `CausalLM` but its name, by which Keras finds it."""
    known = keras.saving.get_registered_object(f"keras_llm>{family.name}")
    if isinstance(known, type):
        return known
    about = {"__module__": __package__, "__doc__": inspect.getdoc(CausalLM)}
    return register(type(family.name, (CausalLM,), about))


def model_around(decoder: Decoder) -> CausalLM:
    return family_class(decoder.config.family)._around(decoder)
