"""The exception that reaches the user as a message instead of a traceback."""

LONGEST_CAUSE = 700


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


def in_one_line(error: BaseException) -> str:
    """Keep an error's later lines too, where torch puts NCCL's cause, but not the C++ stack behind them."""
    return joined_lines(f"{type(error).__name__}: {error}")


def joined_lines(text: str) -> str:
    return " ".join(text.partition("Exception raised from ")[0].split())[:LONGEST_CAUSE].rstrip(".:")
