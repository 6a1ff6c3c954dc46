"""The tokens that llama.cpp knows by their text, whatever type a file gives them."""

import re
from collections.abc import Collection

_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_ENDS = (
    "<|eot_id|> <|eom_id|> <|eot|> <|im_end|> <|end|> <|return|> <|call|> <|flush|> <|calls|> "
    "<end_of_turn> <|endoftext|> <|end_of_text|> </s> <EOT> _<EOT> [EOT] [EOS] <end_of_utterance> "
    f"<eos> <turn|> <|tool_response> <{_BAR}end▁of▁sentence{_BAR}> [e~[ <|ifm|im_end|>"
).split()
# For filling in code, by the key that may name another token instead.
FILLING = {
    "fim_pre": "<|fim_prefix|> <fim-prefix> <fim_prefix> <PRE> ▁<PRE> <|code_prefix|> <|prefix|> "
    f"<{_BAR}fim▁begin{_BAR}>",
    "fim_suf": "<|fim_suffix|> <fim-suffix> <fim_suffix> <SUF> ▁<SUF> <|code_suffix|> <|suffix|> "
    f"<{_BAR}fim▁hole{_BAR}>",
    "fim_mid": "<|fim_middle|> <fim-middle> <fim_middle> <MID> ▁<MID> <|code_middle|> <|middle|> "
    f"<{_BAR}fim▁end{_BAR}>",
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|>",
}
END_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")  # it stops at each of these
_HARMONY = ("<|channel|>", "<|message|>", "<|start|>", "<|constrain|>")
ALL = frozenset([*_ENDS, *_HARMONY, *" ".join(FILLING.values()).split()])

# In a model with such a name, every special token but three swallows the space after it.
STRIPPING_NAME = re.compile("phi-?3", re.IGNORECASE)
NOT_STRIPPING = ("<unk>", "<s>", "<|endoftext|>")


def never_ends(tokens: Collection[str]) -> set[str]:
    """gpt-oss closes a message within its reply by <|end|>, and to Gemma 4 </s> is HTML."""
    calls = "<|call|>" in tokens or "<|calls|>" in tokens
    is_harmony = calls and ("<|return|>" in tokens or "<|flush|>" in tokens)
    applies = {"<|end|>": is_harmony, "</s>": "<|tool_response>" in tokens}
    return {token for token in applies if applies[token]}


def ends_among(tokens: Collection[str]) -> list[str]:
    return [text for text in _ENDS if text in tokens and text not in never_ends(tokens)]
