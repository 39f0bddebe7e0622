"""Invalidation of `functools.cached_property` values."""

from contextlib import suppress


def invalidate_caches(instance: object, *property_names: str) -> None:
    """Delete the values of cached properties, so that the next access computes them again.

    Args:
        instance: The object that owns the properties.
        *property_names: The names of the properties. One that has no cached value is skipped.

    Raises:
        AttributeError: If the class has no such property, since a misspelled name would leave a stale value.
    """
    for name in property_names:
        if not hasattr(type(instance), name):
            raise AttributeError(f"{type(instance).__name__} has no cached property {name!r}.")
        with suppress(AttributeError):
            delattr(instance, name)
