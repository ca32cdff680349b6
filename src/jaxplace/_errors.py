"""Defines every error that jaxplace raises on purpose."""


class JaxplaceError(Exception):
    """The base of jaxplace's own errors."""


class PlaceError(JaxplaceError, ValueError):
    """A place is unknown, absent from this process, or unfit for what was asked of it."""


class CopyRequiredError(JaxplaceError, ValueError):
    """`copy=False` was asked for, and the data cannot get there without a copy."""


class CheckError(JaxplaceError, AssertionError):
    """A `check`, or one of `jaxplace.asserts`, failed."""


class BudgetError(JaxplaceError, AssertionError):
    """A `budget` was exceeded."""


class TraceError(JaxplaceError, ValueError):
    """A folder cannot be read, or written, as a trace."""


class UnsupportedJaxError(JaxplaceError, RuntimeError):
    """The installed JAX has moved something that jaxplace relies on."""
