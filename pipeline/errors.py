"""The exception that reaches the user as a message instead of a traceback."""

import errno

LONGEST_CAUSE = 700
NETWORK_LIBRARIES = {"aiohttp", "botocore", "http", "httpcore", "httpx", "requests", "socket", "ssl", "urllib"}
NETWORK_NUMBERS = {
    errno.ENETDOWN,
    errno.ENETUNREACH,
    errno.ENETRESET,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
    errno.ENOTCONN,
}


class UserError(Exception):
    """Something the user can put right. The message names the cause and the cure."""


class StartFailed(UserError):
    """An engine did not come up. That is final, unless it takes the place of one that did."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def first_line(error: BaseException) -> str:
    """Cut a library's error down to fit inside one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def lost_connection(error: BaseException | None) -> BaseException | None:
    """Return the network's error, if this is one or was raised from one. Libraries pass some off as a missing file."""
    if error is None or isinstance(error, BrokenPipeError):  # as when the reader of our output has gone
        return None
    libraries = {kind.__module__.partition(".")[0].rstrip("0123456789") for kind in type(error).__mro__}
    is_systems = isinstance(error, OSError) and (isinstance(error, TimeoutError) or error.errno in NETWORK_NUMBERS)
    if is_systems or isinstance(error, ConnectionError) or libraries & NETWORK_LIBRARIES:
        return error
    return lost_connection(error.__cause__)


def in_one_line(error: BaseException) -> str:
    """Join an error's lines, since torch puts NCCL's cause on later ones, and leave out the C++ stack."""
    return joined_lines(f"{type(error).__name__}: {error}")


def joined_lines(text: str) -> str:
    return " ".join(text.partition("Exception raised from ")[0].split())[:LONGEST_CAUSE].rstrip(".:")
