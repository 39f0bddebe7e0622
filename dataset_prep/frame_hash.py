"""The content hash of a DataFrame source.

Manifests written under pandas 2 store this hash, and it covers the dtypes. Pandas 3 infers other dtypes for the same
data, so each column is first cast to its pandas 2 dtype. Otherwise those datasets would be rebuilt.
"""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from itertools import product
from typing import NamedTuple

import pandas as pd


class HashVariant(NamedTuple):
    """The properties of a pandas 2 DataFrame that its pandas 3 equivalent does not determine.

    The defaults are what `read_csv`, `to_datetime` and `convert_dtypes` produced.
    """

    keeps_time_unit: bool = False  # the unit was explicit, or came from Parquet, instead of being nanoseconds
    has_none_for_nan: bool = False  # a missing string was None instead of NaN
    has_arrow_strings: bool = False  # a `string` column was `string[pyarrow]` instead of `string[python]`


def list_hash_variants(frames: Iterable[pd.DataFrame]) -> list[HashVariant]:
    """Return the variants that can give `frames` distinct hashes, starting with the default variant."""
    columns = [column for frame in frames for _, column in frame.reset_index(allow_duplicates=True).items()]
    is_undetermined = (
        any(column.dtype.kind in "mM" for column in columns),
        any(column.dtype.name == "str" and column.hasnans for column in columns),
        any(column.dtype.name == "string" for column in columns),
    )
    return [HashVariant(*flags) for flags in product(*(sorted({False, flag}) for flag in is_undetermined))]


def hash_frame(frame: pd.DataFrame, variant: HashVariant | None = None) -> str:
    """Return the hexadecimal SHA-256 hash of the dtypes, values and named index of `frame`.

    Args:
        frame: The source table.
        variant: How to convert `frame` to pandas 2 dtypes. None selects the default variant.
    """
    is_simulated = frame.attrs.get("simulated")
    # The simulator sets the unit of its time column to seconds explicitly.
    has_seconds = str(frame.dtypes.get("time")).startswith("datetime64[s")
    variant = variant or HashVariant(keeps_time_unit=bool(is_simulated) and has_seconds)
    if has_named_index := any(frame.index.names):
        frame = frame.set_index([_cast_to_pandas_2(level, variant) for _, level in frame.index.to_frame().items()])
    columns = [(name, _cast_to_pandas_2(column, variant)) for name, column in frame.items()]
    string_repr = "string[pyarrow]" if variant.has_arrow_strings else "string[python]"
    signature = str([*((name, column.dtype) for name, column in columns), is_simulated])
    for storage in ("pyarrow", "python"):
        signature = signature.replace(repr(pd.StringDtype(storage)), string_repr)
    digest = hashlib.sha256(signature.encode())
    for _, column in columns:
        may_hold_lists = column.dtype == object or (
            isinstance(column.dtype, pd.ArrowDtype) and column.dtype.kind == "O"
        )
        hashable = column.astype(object).map(str) if may_hold_lists else column
        digest.update(pd.util.hash_pandas_object(hashable, index=has_named_index).to_numpy().tobytes())
    return digest.hexdigest()


def _cast_to_pandas_2(column: pd.Series, variant: HashVariant) -> pd.Series:
    """Cast `column` to the dtype that pandas 2 gave to the same values."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        categories = _cast_to_pandas_2(column.cat.categories.to_series(), variant)
        return column.cat.rename_categories(pd.Index(categories, dtype=categories.dtype))
    if column.dtype.name == "str":
        return column.astype(object).mask(column.isna() & variant.has_none_for_nan, None)
    if column.dtype.kind in "mM" and not (variant.keeps_time_unit or isinstance(column.dtype, pd.ArrowDtype)):
        with suppress(ValueError):  # nanoseconds cover only the years 1677 to 2262
            return column.dt.as_unit("ns")
    return column
