"""Invalidation of cached properties."""

from functools import cached_property

import pytest

from recbole_stgcan.cached_properties import invalidate_caches


class Square:
    side = 2

    @cached_property
    def area(self):
        return self.side**2


def test_invalidated_property_is_recomputed():
    square = Square()
    invalidate_caches(square, "area")  # Nothing is cached yet.
    assert square.area == 4
    square.side = 3
    assert square.area == 4
    invalidate_caches(square, "area")
    assert square.area == 9


def test_unknown_property_name_is_rejected():
    with pytest.raises(AttributeError, match="no cached property 'volume'"):
        invalidate_caches(Square(), "volume")
