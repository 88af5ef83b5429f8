"""Patterns for the formats of JSON Schema. Where validators disagree, they keep to what all of them accept."""

_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_FOURS = r"(?:0[48]|[2468][048]|[13579][26])"
_DAY = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = rf"(?:{_YEAR}-{_DAY}|(?:\d\d{_FOURS}|{_FOURS}00)-02-29)"
_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(?:\.\d{{1,9}})?(?:Z|[+-]{_CLOCK})"
_PERIOD = r"T(?:\d+H(?:\d+M(?:\d+S)?)?|\d+M(?:\d+S)?|\d+S)"
_LABEL = r"[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_WORDS = r"[a-zA-Z0-9]+(?:-+[a-zA-Z0-9]+)*"
_BYTE = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4, _HEX = rf"(?:{_BYTE}\.){{3}}{_BYTE}", "[0-9a-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"


def _groups(least: int, most: int) -> str:
    return f"(?:{_GROUP}(?::{_GROUP}){{{max(0, least - 1)},{most - 1}}}){'' if least else '?'}" if most else ""


_IPV6 = "|".join([_groups(8, 8), *(f"{_groups(count, count)}::{_groups(0, 7 - count)}" for count in range(8))])
_PLAIN = rf"(?:[\w.~!$&'()*+,;=-]|%{_HEX}{{2}})"
_SEGMENT = rf"(?:{_PLAIN}|[:@])"
_PATH, _ENDING = rf"(?:/{_SEGMENT}*)*", rf"(?:\?(?:{_SEGMENT}|[/?])*)?(?:#(?:{_SEGMENT}|[/?])*)?"
_HOST = rf"//(?:(?:{_PLAIN}|:)+@)?(?:[\w~-]+(?:\.[\w~-]+)*|\[(?:{_IPV6})\])(?::[1-5]?\d{{1,4}})?"
_URI = rf"(?:file://|[a-zA-Z][a-zA-Z0-9+.-]*:(?:{_HOST}|/?{_SEGMENT}+)){_PATH}{_ENDING}"
_REFERENCE = rf"{_URI}|(?:{_HOST}{_PATH}|/?(?:{_PLAIN}+{_PATH})?){_ENDING}"
_EMAIL = rf"[\w'+-]+(?:\.[\w'+-]+)*@(?:{_WORDS}\.)+[a-zA-Z]{{2,}}"
_POINTER = r"(?:/(?:[^/~]|~[01])*)*"

# A name that JSON Schema doesn't define only describes, as `password` and `binary` do. None can't be enforced.
FORMATS: dict[str, str | None] = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P(?:\d+W|{_PERIOD}|(?:\d+Y(?:\d+M(?:\d+D)?)?|\d+M(?:\d+D)?|\d+D)(?:{_PERIOD})?)",
    **dict.fromkeys(("email", "idn-email"), _EMAIL),
    **dict.fromkeys(("hostname", "idn-hostname"), rf"{_LABEL}(?:\.{_LABEL})*"),
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    **dict.fromkeys(("uri", "iri"), _URI),
    **dict.fromkeys(("uri-reference", "iri-reference"), _REFERENCE),
    "uri-template": rf"(?:[\w.~!$&()*+,;=:@/?#-]|%{_HEX}{{2}}|\{{[+#./;?&]?\w+\*?(?:,\w+\*?)*\}})*",
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(?:0|[1-9]\d*)(?:#|{_POINTER})",
    "regex": None,
    "uuid": rf"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    # pydantic's
    **{f"uuid{n}": rf"{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}" for n in range(1, 9)},
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
}
