"""Decides whether an unknown field of a request is refused or ignored.

Clients gain fields all the time, and nearly all are about billing, caching or tracing. So a field
is refused only if it is known to change an answer, here or in another server, or is misspelt.
"""

import difflib
import logging
import re
from collections.abc import Collection, Mapping
from typing import Any

_CHANGING = re.compile(
    "|".join(
        r"""
        messages? input prompt system instructions documents query suffix conversation thread
        previous_response_id context_management compaction background container
        tools tool_choice functions function_call mcp_servers web_search_options moderation
        n best_of echo seed temperature top_[a-z_]+ min_p typical_p tfs_z \w+_penalty logit_bias
        mirostat dry_multiplier xtc_probability dynatemp_range samplers use_beam_search
        (max|min)_\w*tokens n_predict num_predict stop stop_\w+ ignore_eos include_stop_\w+
        bad_words allowed_token_ids logits_processors \w*logprobs n_probs audio modalities lora
        response_format text format output_config output_format json_schema grammar guided_\w+
        structured_outputs reasoning reasoning_(effort|budget|format) think thinking \w*_thinking
        verbosity \w*template\w* add_\w+_(prompt|tokens) skip_special_tokens continue_final_message
        options raw truncate\w* prompt_embeds mm_processor_kwargs dimensions normalized? task
        late_chunking embedding_types? input_type prompt_name instruction rank_fields
        max_chunks_per_doc relevant_spans
        """.split()
    )
)
# The value with which each does nothing, if that is not false, 0 or empty.
_NEUTRAL: dict[str, Any] = {"function_call": "none", "embedding_type": "float"}
_NEUTRAL |= dict.fromkeys(
    "n best_of top_p typical_p tfs_z length_penalty repeat_penalty repetition_penalty normalize "
    "normalized skip_special_tokens add_generation_prompt".split(),
    1,
)
_NEUTRAL |= {name: {} for name in ("logit_bias", "chat_template_kwargs", "options")}
_USUAL = re.compile(r"user|\w*metadata|store|service_tier|safety_identifier|\w*cache\w*")
_MOST_FIELDS, _told = 200, set[str]()


def problem_with(fields: Mapping[str, Any], taken: Collection[str]) -> tuple[str, str] | None:
    """The first field to refuse, and why. The log names each other one, the first time."""
    if len(others := [name for name in fields if name not in taken]) > _MOST_FIELDS:
        return others[0], f"This is one of more than {_MOST_FIELDS} unknown fields"
    for name, value in ((name[:64], fields[name]) for name in others):
        if _CHANGING.fullmatch(name):
            if value not in ([_NEUTRAL[name]] if name in _NEUTRAL else [0, "", []]):
                return name, "This field is not supported"
        elif meant := difflib.get_close_matches(name.lower(), taken, 1, 0.9):
            return name, f"This field is not supported. Is it {meant[0]}?"
        elif not (_USUAL.fullmatch(name) or name in _told or len(_told) > _MOST_FIELDS):
            _told.add(name)
            logging.getLogger("uvicorn.error").warning("Requests' field %r is not read.", name)
    return None
