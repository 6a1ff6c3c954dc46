"""The families that take images: for each, its tower, its projector and its preprocessing."""

from keras_llm.families.vision import gemma3, gemma4, llama4, pixtral, qwen, smolvlm
from keras_llm.families.vision.family import VisionFamily

VISION_FAMILIES: dict[str, VisionFamily] = {
    family.model_type: family
    for module in (gemma3, gemma4, llama4, pixtral, qwen, smolvlm)
    for family in module.FAMILIES
}
