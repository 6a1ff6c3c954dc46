"""What a multimodal checkpoint says beside its text model."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from keras_llm.architecture.vision import Tower
from keras_llm.families.vision import VISION_FAMILIES
from keras_llm.families.vision.family import Fields, VisionFamily
from keras_llm.utils.fields import Config
from keras_llm.vision.processor import ImageProcessor

IMAGE_PROCESSOR, PROCESSOR = "preprocessor_config.json", "processor_config.json"
PROCESSOR_FILES = (IMAGE_PROCESSOR, PROCESSOR, "video_preprocessor_config.json")
_SHARED = ("tie_word_embeddings", "vocab_size", "dtype")  # at the top, and in text_config


@dataclass(frozen=True)
class VisionConfig:
    """A checkpoint's vision settings. They are checked lazily, so bad ones never break text.

    Attributes:
        fields: The top of config.json, without its `text_config`.
        text: The text model's.
        files: The content of those `PROCESSOR_FILES` that it has.
    """

    fields: Fields
    text: Config
    files: Mapping[str, Fields] = field(default_factory=dict)

    @property
    def family(self) -> VisionFamily:
        return VISION_FAMILIES[self.fields["model_type"]]

    @functools.cached_property
    def tower(self) -> Tower:
        return self.family.tower(Config(self.fields, self.family.defaults), self.text)

    @property
    def settings(self) -> Fields:
        """The image processor's. transformers 5 keeps them within the processor's."""
        within = Config(self.files.get(PROCESSOR, {})).section("image_processor")
        return within or dict(self.files.get(IMAGE_PROCESSOR, {}))

    def with_settings(self, settings: Mapping[str, Any]) -> VisionConfig:
        files = dict(self.files)
        if "image_processor" in files.get(PROCESSOR, {}):
            files[PROCESSOR] = files[PROCESSOR] | {"image_processor": dict(settings)}
        if IMAGE_PROCESSOR in files or "image_processor" not in files.get(PROCESSOR, {}):
            files[IMAGE_PROCESSOR] = dict(settings)
        return replace(self, files=files)

    def around(self, text: Fields) -> Fields:
        """The whole config.json, for a text model that has these fields now."""
        tower = Config(self.fields).section("vision_config")
        own = self.fields | {name: text[name] for name in _SHARED if name in text}
        own |= {"architectures": [self.family.transformers_class]}
        own |= {"vision_config": {k: v for k, v in tower.items() if not k.endswith("dtype")}}
        own |= {"audio_config": None} if "audio_config" in own else {}  # which is never loaded
        text = text | {"model_type": self.family.text_type or text["model_type"]}
        return own | {"text_config": {k: v for k, v in text.items() if k != "architectures"}}

    @functools.cached_property
    def processor(self) -> ImageProcessor:
        given = {name: value for name, value in self.settings.items() if value is not None}
        settings = Config(given, self.family.settings, "The image processor's ")
        top = Config(self.fields, self.family.defaults)
        return self.family.processor(top, self.text, settings, self.tower)
