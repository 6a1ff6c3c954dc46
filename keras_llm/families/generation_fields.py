"""The fields of generation_config.json, which an older checkpoint keeps in config.json."""

from collections.abc import Mapping
from typing import Any

from keras_llm.utils.fields import Config

HONOURED = (
    "max_new_tokens max_length do_sample temperature top_k top_p min_p repetition_penalty "
    "stop_strings min_new_tokens min_length presence_penalty frequency_penalty typical_p "
    "epsilon_cutoff eta_cutoff suppress_tokens begin_suppress_tokens bad_words_ids sequence_bias "
    "no_repeat_ngram_size encoder_no_repeat_ngram_size forced_bos_token_id forced_eos_token_id"
).split()
# These ask for another way of decoding. Each has the value at which it does not.
UNSUPPORTED = {
    **dict.fromkeys(
        "num_beams num_return_sequences guidance_scale encoder_repetition_penalty".split(), 1
    ),
    **dict.fromkeys(
        "penalty_alpha exponential_decay_length_penalty top_h max_time dola_layers "
        "force_words_ids constraints token_healing watermarking_config".split(),
        0,
    ),
}
ALL = (*HONOURED, *UNSUPPORTED, "length_penalty", "early_stopping")  # those two need beams


def end_ids_in(generation_config: Mapping[str, Any]) -> list[int]:
    return Config(generation_config, {}, "The generation config's ").token_ids("eos_token_id")
