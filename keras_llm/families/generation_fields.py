"""The fields of generation_config.json, which an older checkpoint keeps in config.json."""

HONOURED = (
    "max_new_tokens max_length do_sample temperature top_k top_p min_p repetition_penalty "
    "stop_strings min_new_tokens presence_penalty frequency_penalty"
).split()
# These would change the text too. Each has the value at which it does not.
UNSUPPORTED = {
    **dict.fromkeys(
        "num_beams num_return_sequences typical_p guidance_scale "
        "encoder_repetition_penalty".split(),
        1,
    ),
    **dict.fromkeys(
        "no_repeat_ngram_size min_length epsilon_cutoff eta_cutoff penalty_alpha "
        "bad_words_ids suppress_tokens begin_suppress_tokens sequence_bias forced_bos_token_id "
        "forced_eos_token_id exponential_decay_length_penalty top_h max_time dola_layers "
        "force_words_ids constraints token_healing watermarking_config".split(),
        0,
    ),
}
ALL = (*HONOURED, *UNSUPPORTED, "length_penalty", "early_stopping")  # those two need beams
