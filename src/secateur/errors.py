"""The errors that a user can cause, and so can mend."""

import re


class SecateurError(ValueError):
    """Bad input, or a request that cannot be met. The message is one line and names the cause."""


class BudgetError(SecateurError):
    """No allowed cut meets the budget."""


def first_line(error: BaseException) -> str:
    """Of another library's error, to quote in one of these. A line that ends in a colon takes the next."""
    return re.sub(r":\s*\n\s*", ": ", str(error).strip()).partition("\n")[0]
