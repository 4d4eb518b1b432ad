"""The errors that a user can cause, and so can mend."""


class SecateurError(ValueError):
    """Bad input, or a request that cannot be met. The message is one line and names the cause."""


class BudgetError(SecateurError):
    """No allowed cut meets the budget."""
