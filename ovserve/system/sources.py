"""Identifies the code that a cached result was made by, with no list of files to keep up."""

import hashlib
import re
from collections.abc import Iterator
from functools import cache
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, resolve_name
from pathlib import Path

# Parsing each file in full would add a tenth of a second to a load.
_IMPORT = re.compile(r"^[ \t]*(?:from +(\S+) +)?import +(\([^)]*\)|.*)", re.MULTILINE)


@cache
def source_digest(module: str) -> str:
    """Covers the module and all that it imports, directly or not, from its own top-level package and from ovserve."""
    packages, sources, pending = {"ovserve", module.partition(".")[0]}, dict[str, str](), [module]
    while pending:
        if (name := pending.pop()) not in sources and name.partition(".")[0] in packages:
            spec = find_spec(name)
            sources[name] = Path(spec.origin).read_text(encoding="utf-8") if spec and spec.origin else ""
            pending += _imports(sources[name], spec, packages) if spec else ()
    return hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()


def _imports(source: str, importer: ModuleSpec, packages: set[str]) -> Iterator[str]:
    for origin, listed in _IMPORT.findall(source):
        names = re.findall(r"(?:^|[(,])\s*([\w.]+)", re.sub("#.*", "", listed))
        if not origin:
            yield from names
        elif (origin := resolve_name(origin, importer.parent)).partition(".")[0] in packages:
            yield origin
            if (spec := find_spec(origin)) and spec.submodule_search_locations:  # then a name may be a module
                yield from (f"{origin}.{name}" for name in names)
