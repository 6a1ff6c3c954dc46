"""llama.cpp's pre-tokenizers. A GGUF file holds only the name, in `tokenizer.ggml.pre`."""

from typing import NamedTuple

from keras_llm.text.pipelines import BEFORE_A_WORD, CONTRACTIONS, SPACES, split_pattern

NORMAL, UNKNOWN, CONTROL, ADDED, UNUSED, BYTE = range(1, 7)  # the types of tokens
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
GPT2, DIGITS = "ByteLevel", "Digits"  # steps that `tokenizers` has. Any other is a pattern


def _cased_words(ending: str, digits: str) -> str:
    words = f"{BEFORE_A_WORD}{_UPPER}*{_LOWER}+{ending}|{BEFORE_A_WORD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"


_LLAMA3 = (split_pattern(r"\p{L}", r"\p{N}{1,3}"),)
_DEEPSEEK = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{SPACES}",
)
_EASTERN = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"


class Rule(NamedTuple):
    """We write the first of its `names`. `adds_bos` holds where a file does not say."""

    names: str
    steps: tuple[str, ...]
    ignore_merges: bool = False
    adds_bos: bool = False


RULES = (
    Rule("gpt-2 phi-2 olmo mpt exaone4 gigachat a.x-4.0 mellum trillion", (GPT2,)),
    Rule("smollm starcoder refact command-r exaone minerva-7b", (DIGITS, GPT2)),
    Rule("qwen2 deepseek-r1-qwen megrez kormo f2llmv2", (split_pattern(r"\p{L}", r"\p{N}"),)),
    Rule("qwen35", (split_pattern(r"\p{L}\p{M}", r"\p{N}"),)),
    Rule("dbrx smaug-bpe chatglm-bpe", _LLAMA3),
    Rule("llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2 midm-2.0", _LLAMA3, True, True),
    Rule("glm4 glm5", _LLAMA3, True),
    Rule("tekken pixtral", (_cased_words("", r"\p{N}"),), True, True),
    Rule("gpt-4o llama4 kanana2", (_cased_words(f"{CONTRACTIONS}?", r"\p{N}{1,3}"),)),
    Rule("deepseek-v3", _DEEPSEEK),
    Rule("deepseek-coder", (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EASTERN, r"\p{N}")),
    Rule("default", (r"[\p{P}$+<=>^~|]+", _GPT2_WORDS, r"\p{N}+", "[0-9]{3}")),
)
BY_NAME = {name: rule for rule in RULES for name in rule.names.split()}
