"""The ways of cutting text that GGUF files name in `tokenizer.ggml.pre`."""

from typing import NamedTuple

from pyengine.text.splitting import SPACE, Splitting, Step, replacing


class PreTokenizer(NamedTuple):
    splitting: Splitting
    whole_words: bool = False  # a word that is a token is taken without merging
    add_bos: bool = False  # unless the file says otherwise
    whole_line_breaks: bool = False


def _isolating(*patterns: str) -> list[Step]:
    """Steps that each cut the pieces so far, before and after every match."""
    return [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in patterns
    ]


def _sequence(*steps: Step) -> Step:
    return {"type": "Sequence", "pretokenizers": list(steps)}


def _bytes(*patterns: str, whole_words: bool = False, add_bos: bool = False) -> PreTokenizer:
    """The rule of a vocabulary whose tokens spell bytes."""
    spell = dict.fromkeys(("add_prefix_space", "trim_offsets", "use_regex"), False)
    steps = _sequence(*_isolating(*patterns), {"type": "ByteLevel", **spell})
    return PreTokenizer(Splitting(None, steps), whole_words, add_bos)


def _any(*patterns: str) -> str:
    return "|".join(patterns)


_ENDINGS = r"'s|'t|'re|'ve|'m|'ll|'d"
_ENDING = f"(?i:{_ENDINGS})"
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # what a word may start with, such as a space
_SPACES = r"\s+(?!\S)|\s+"
_BLANKS = _any(r"\s*[\r\n]+", _SPACES)
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_BREAKS = r"[\r\n]*"
_PATH_SYMBOLS = _SYMBOLS + r"[\r\n/]*"
_PUNCTUATION = r" ?[\p{P}\p{S}]+"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_NUMBER = r"\p{N}+"
# These two cut a number that stands alone into thousands: 1 234 567.
_THOUSANDS = r"\A\p{N}{1,2}(?=(?:\p{N}{3})+\z)", r"\p{N}{3}"
_HAN_AND_KANA = r"[\u4e00-\u9fa5\u3040-\u30ff]+"
_DEEPSEEK_SCRIPTS = r"[\u0800-\u9fa5\uac00-\ud7ff]+"
_GPT2 = _any(_ENDINGS, r" ?\p{L}+", r" ?\p{N}+", _SYMBOLS, _SPACES)
_BLOOM = " ?[^(\\s|.,!?…。，、।۔،)]+"
# The letters that have a case, but for some that DeepSeek's list lacks.
_DEEPSEEK_LETTERS = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\uab68"
    r"\x{10570}-\x{105bc}\x{10d50}-\x{10d85}\x{16e40}-\x{1df2a}]]"
)
_AFMOE_SCRIPTS = (
    r"[\u0e40-\u0eff\u1000-\u109f\u1100-\u11ff\u1780-\u17ff\u2f00-\u2fdf\u3040-\u30ff"
    r"\u3400-\u4dbf\u4e00-\ufaff\uff65-\uff9f]+"
)
_YOUTU_SCRIPTS = _any(
    r"[\uac00-\ud7a3\u3131-\u318e]+",
    r"[！…“”‘’—：；，\u3001-\u303f\ufe30-\ufe4f]+",
    r"[\u3105-\u312f]+",
    _HAN_AND_KANA,
)


def _by_letters(number: str, word: str = r"\p{L}+", symbols: str = _SYMBOLS + _BREAKS) -> str:
    """GPT-4's way, and its relatives'."""
    return _any(_ENDING, _LEAD + word, number, symbols, _BLANKS)


def _by_case(*others: str, ending: str = "", without: str = "") -> str:
    """GPT-4o's way: a capital starts a new word."""
    upper = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{without}]"
    lower = rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{without}]"
    words = f"{_LEAD}{upper}*{lower}+{ending}", f"{_LEAD}{upper}+{lower}*{ending}"
    return _any(*words, *others, _BLANKS)


def _by_marked_letters(*others: str) -> str:
    """DeepSeek V3's way: an ASCII word keeps the punctuation mark before it."""
    return _any(r"[!-/:-@\[-`{-~][A-Za-z]+", r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+", *others)


_LLAMA3 = _by_letters(_THREE_DIGITS)
_QWEN2 = _by_letters(_DIGIT)
_GPT4O = _by_case(_THREE_DIGITS, _PATH_SYMBOLS, ending=f"{_ENDING}?")
_DEEPSEEK3 = _by_marked_letters(_PUNCTUATION + _BREAKS, _BLANKS)
_RUNS_OF_SPACES = [rf"\s{{{count}}}(?!\S)" for count in (512, 256, 128, 64, 32, 16, 8, 4, "1,2")]

# Gemma 4 keeps each run of line breaks apart from the text around it.
GEMMA4 = Splitting(replacing(" ", SPACE), *_isolating(r"\n+"))
# Each line starts with a space, and each space starts a word.
_MMBERT = Splitting(replacing(r" |^(?=[^ \n▁])", SPACE), *_isolating(r"\n+|▁[^▁\n]*"))
_LOWER_CASE = {"type": "Sequence", "normalizers": [{"type": "Lowercase"}, replacing(r"\s+", " ")]}

# When a tokenizer is written to GGUF, it gets the first name that cuts as it does.
_RULES = {
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum "
    "modern-bert roberta-bpe jina-es jina-de jina-v1-en jina-v2-es jina-v2-de "
    "jina-v2-code": _bytes(_GPT2),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": _bytes(_DIGIT, _GPT2),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2 midm-2.0 jina-v5-nano": _bytes(
        _LLAMA3, whole_words=True, add_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": _bytes(_LLAMA3),
    "glm4 glm5": _bytes(_LLAMA3, whole_words=True),
    "minicpm5": _bytes(_THREE_DIGITS, _by_letters(_NUMBER), whole_words=True),
    "k2-horizon": _bytes(_by_letters(_THREE_DIGITS, r"[\p{L}\p{M}\u200c\u200d]+")),
    "jais-2": _bytes(_any(_LLAMA3.removesuffix(f"|{_SPACES}"), *_RUNS_OF_SPACES, r"\s")),
    "qwen2 deepseek-r1-qwen stablelm2 hunyuan solar-open grok-2 megrez kormo f2llmv2 domyn-edge "
    "bailingmoe bailingmoe2 llada-moe": _bytes(_QWEN2),
    "qwen35": _bytes(_by_letters(_DIGIT, r"[\p{L}\p{M}]+", r" ?[^\s\p{L}\p{M}\p{N}]+" + _BREAKS)),
    "seed-coder": _bytes(_by_letters(_DIGIT, symbols=_SYMBOLS)),
    "ufakzeka": _bytes(_QWEN2.removeprefix(f"{_ENDING}|")),
    "laguna": _bytes(r"\n+", _QWEN2),
    "exaone-moe": _bytes(
        _by_letters(_DIGIT, r"\p{L}\p{M}*(?: ?\p{L}\p{M}*)*", _SYMBOLS + r"[\r\n/]?")
    ),
    "tekken pixtral nemotron-3.5-embed": _bytes(
        _by_case(_DIGIT, _PATH_SYMBOLS), whole_words=True, add_bos=True
    ),
    "tekken-num3": _bytes(
        _by_case(_NUMBER, _PATH_SYMBOLS), *_THOUSANDS, whole_words=True, add_bos=True
    ),
    "gpt-4o llama4 minimax-m2 kanana2 talkie": _bytes(_GPT4O),
    "inkling2 granite-embed-multi-97m": _bytes(_GPT4O, whole_words=True),
    "tiny_aya cohere2moe": _bytes(r"(?<!\d)\d++\b", _THOUSANDS[0], _GPT4O),
    "youtu": _bytes(
        _YOUTU_SCRIPTS, _by_case(_DIGIT, _PATH_SYMBOLS, ending=f"{_ENDING}?"), whole_words=True
    ),
    "kimi-k2": _bytes(
        _any(
            r"\p{Han}+",
            _by_case(_THREE_DIGITS, _SYMBOLS + _BREAKS, ending=f"{_ENDING}?", without=r"&&\P{Han}"),
        )
    ),
    "flint": _bytes(
        _THREE_DIGITS, _HAN_AND_KANA, _by_case(_PUNCTUATION + _BREAKS, ending=f"{_ENDING}?")
    ),
    "deepseek-coder": _bytes(r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_SCRIPTS, _DIGIT),
    "deepseek-llm": _bytes(
        r"[\r\n]",
        rf"\s?{_DEEPSEEK_LETTERS}+",
        r"\s?[!-/:-~！-／：-～‘-‟\u3000-\u3002]+",
        r"\s+$",
        _DEEPSEEK_SCRIPTS,
        _NUMBER,
    ),
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4": _bytes(_THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK3),
    "spark2_5": _bytes(_DIGIT, _HAN_AND_KANA, _by_marked_letters(_PUNCTUATION, r"[\r\n]", _SPACES)),
    "afmoe": _bytes(_NUMBER, *_THOUSANDS, _AFMOE_SCRIPTS, _DEEPSEEK3),
    "falcon": _bytes(r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"),
    "bloom poro-chat gpt3-finnish": _bytes(_BLOOM),
    "viking": _bytes(_BLOOM, _DIGIT),
    "chameleon": _bytes(
        "<sentinel:[0-9]+>",
        "IMGIMG[A-I]{1,4}Z",
        r"[\t\n]| {4}| {2}",
        _DIGIT,
        r"[\p{P}!-/:-@\[-`{-~]",
        _GPT2,
        add_bos=True,
    ),
    "superbpe": _bytes(_NUMBER, *_THOUSANDS),
    "zonos3": _bytes(_any(_THREE_DIGITS, r" ?[^\s\p{L}\p{N}]{2,}[\r\n/]*", r" +(?!\S)")),
    "default": _bytes(r"[\p{P}$+<=>^~|]+", _GPT2, _NUMBER, "[0-9]{3}"),
    # The tokens of these spell characters.
    "gemma4 granite-embed-multi-311m": PreTokenizer(GEMMA4, add_bos=True, whole_line_breaks=True),
    "sarvam-moe domyn-small": PreTokenizer(GEMMA4),
    "mmbert": PreTokenizer(_MMBERT, whole_line_breaks=True),
    "soprano": PreTokenizer(
        Splitting(_LOWER_CASE, _sequence(*_isolating(_DIGIT, r"\s+|[\p{L}\p{N}_]+")))
    ),
    "whitespace": PreTokenizer(Splitting(None, {"type": "WhitespaceSplit"})),
}
PRE_TOKENIZERS = {name: rule for names, rule in _RULES.items() for name in names.split()}
