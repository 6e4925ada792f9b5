"""The formats that are enforced. Any other is an annotation, as the specification says."""

INTEGER_RANGES = {
    **{f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (0, 2**bits - 1) for bits in (8, 16, 32, 64)},
}

_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|([0-9]{{2}}{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_SECOND = r":[0-5][0-9](\.[0-9]{1,6})?"  # without a bound, a model may write zeros for ever
_ZONE = f"(Z|[+-]{_MINUTE})"
_TIME = f"{_MINUTE}{_SECOND}{_ZONE}"
_LAX_TIME = f"{_MINUTE}({_SECOND})?{_ZONE}?"

_COUNT = "[0-9]{1,6}"
_HOURS = f"T({_COUNT}H({_COUNT}M({_COUNT}S)?)?|{_COUNT}M({_COUNT}S)?|{_COUNT}S)"
_DAYS = f"({_COUNT}Y({_COUNT}M({_COUNT}D)?)?|{_COUNT}M({_COUNT}D)?|{_COUNT}D)"

_HEX = "[0-9a-fA-F]"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = rf"({_BYTE}\.){{3}}{_BYTE}"
_IPV4_PREFIX = f"{_IPV4}(/(3[0-2]|[12]?[0-9]))?"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_URI_CHARACTER = f"([a-zA-Z0-9._~!$&'()*+,;=-]|%{_HEX}{{2}})"
_PATH_CHARACTER = f"({_URI_CHARACTER}|[:@])"
_QUERY = f"({_PATH_CHARACTER}|[/?])*"


def _hex_groups(most: int) -> str:
    return f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,{most - 1}}})?" if most else ""


_SHORTENED = "|".join(f"{_hex_groups(left)}::{_hex_groups(7 - left)}" for left in range(8))
_IPV6 = f"(({_HEX}{{1,4}}:){{7}}{_HEX}{{1,4}}|{_SHORTENED})"
_IPV6_PREFIX = f"{_IPV6}(/(12[0-8]|1[01][0-9]|[1-9]?[0-9]))?"
_AUTHORITY = rf"(({_URI_CHARACTER}|:)*@)?(\[{_IPV6}\]|{_URI_CHARACTER}*)(:[0-9]{{1,5}})?"
_PATH = f"(//{_AUTHORITY}(/{_PATH_CHARACTER}*)*|/?{_PATH_CHARACTER}({_PATH_CHARACTER}|/)*)"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_STRINGS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P({_DAYS}({_HOURS})?|{_HOURS}|{_COUNT}W)",
    "email": rf"{_ATOM}(\.{_ATOM})*@{_LABEL}(\.{_LABEL})*",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:{_PATH}(\?{_QUERY})?(#{_QUERY})?",
    "uuid": _uuid(_HEX, _HEX),
    # pydantic's own
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    **dict.fromkeys(["ipv4interface", "ipv4network"], _IPV4_PREFIX),
    **dict.fromkeys(["ipv6interface", "ipv6network"], _IPV6_PREFIX),
    **dict.fromkeys(["ipvanyinterface", "ipvanynetwork"], f"{_IPV4_PREFIX}|{_IPV6_PREFIX}"),
    # Python's types need no seconds and no zone, which a model would have to invent.
    "lax time": _LAX_TIME,
    "lax date-time": f"{_DATE}[T ]{_LAX_TIME}",
}
STRING_PATTERNS = {name: rf"^(?:{pattern})\Z" for name, pattern in _STRINGS.items()}
