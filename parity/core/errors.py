"""Errors that the user can fix. The command line prints them as one line and exits with 2."""


class ParityError(Exception):
    """The base class of user-fixable errors. The message names the cause and the remedy."""


class InputError(ParityError, ValueError):
    """Raised for an invalid setting, file, model or call."""


class MissingLibraryError(ParityError, ImportError):
    """Raised when a command requires an optional dependency that cannot be imported."""


class UnconvertibleError(Exception):
    """Raised with the reason that `parity convert` has no torch code for a statement."""
