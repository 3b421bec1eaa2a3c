"""The logger `nixl`, through which NIXL's programs print. Tensorweir's own is `tensorweir`."""

import functools
import logging
import os
import sys

__all__ = ["get_logger", "set_log_level_by_env", "setup_logging"]


def set_log_level_by_env(nixl_logger: logging.Logger) -> None:
    """Gives the logger the level that NIXL_LOG_LEVEL names, if that is set."""
    levels = logging.getLevelNamesMapping() | {"TRACE": logging.DEBUG}
    if (name := os.environ.get("NIXL_LOG_LEVEL", "").upper()) in levels:
        nixl_logger.setLevel(levels[name])
    elif name:
        nixl_logger.warning("NIXL_LOG_LEVEL is %r, which is no level", name)


@functools.cache
def setup_logging() -> None:
    """Has the logger print to standard output, from INFO up. Only the first call does anything."""
    handler, logger = logging.StreamHandler(sys.stdout), logging.getLogger("nixl")
    handler.setFormatter(logging.Formatter("{asctime} {name} {levelname} {message}", style="{"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    set_log_level_by_env(logger)


def get_logger(name: str) -> logging.Logger:
    setup_logging()
    return logging.getLogger("nixl").getChild(name.lstrip("_"))
