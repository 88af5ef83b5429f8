"""A server and its workers log alike: to standard error, and to a file if there is one."""

import logging

_LOGGER = logging.getLogger("ovserve")


def start_logging(level: int, file: str | None = None) -> None:
    logging.basicConfig(format="%(message)s")
    _LOGGER.setLevel(level)
    if file:
        handler = logging.FileHandler(file, encoding="utf-8")
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        _LOGGER.addHandler(handler)


def log_settings() -> tuple[int, str | None]:
    files = [handler.baseFilename for handler in _LOGGER.handlers if isinstance(handler, logging.FileHandler)]
    return _LOGGER.getEffectiveLevel(), next(iter(files), None)
