"""A DataFrame has the hash that version 0.5.0 computed for it under pandas 2."""

import io

import pandas as pd
import pytest

from recbole_stgcan.dataset_prep.provenance import Provenance

CSV = "user,venue,time,lat\nu1,v1,2012-04-03 18:00:09,35.5\nu2,,2012-04-04 01:00:00,35.25\n"


def read_csv(**options):
    return pd.read_csv(io.StringIO(CSV), **options)


DEFAULT_VARIANT_CASES = {
    "strings": (read_csv(), "38c24d53e9fcfd7656a8be19203dbd7b63d14468d8d7318c260d09bce4a148d0"),
    "datetimes": (read_csv(parse_dates=["time"]), "187fd7f8e33b06b323047f906e582ba1ccf6ff8b717a362a78753d661cbfe274"),
    "epochs": (
        read_csv().assign(time=pd.to_datetime([1333476009, 1333476019], unit="s")),
        "cf2c3825c74a1c1672076063d313fcd0025e81cf530275258ad9c2dd99d3e22c",
    ),
    "categorical": (
        read_csv(dtype={"venue": "category"}),
        "cb3108bc5ff2a4ef512b0420c279349b8d5c45bfd12d6b39bc788d304e8b5ff0",
    ),
    "nullable": (read_csv().convert_dtypes(), "070f9aaa28e0e0b7789793cfd264bd4a9bce2c5f09eeeeef36417032ac880875"),
    "named index": (
        read_csv(parse_dates=["time"], index_col=["venue", "time"]),
        "f1b307500e27fb1fcaf129210bd5b5e3684d8ae3f9a63d2dec9ee68b81d0409f",
    ),
}
OTHER_VARIANT_CASES = {
    "explicit unit": (
        read_csv().astype({"time": "datetime64[s]"}),
        "22dabad5a1af6e37b1639b738326a05c153dfc8a6b36d291d4e4381d542d60e1",
    ),
    "None": (
        read_csv(usecols=["user"]).assign(x=["a", None]),
        "3d4d4ee301c7b7bd682517dd6a1d29a37e5e23db85fdc27cad87e05852ccdadd",
    ),
    "arrow strings": (
        read_csv(dtype="string[pyarrow]"),
        "ee4553d322bd61bd96fd2650115a018b4e726783db99a1a2d68925d9467d31f8",
    ),
}


@pytest.mark.parametrize("case", DEFAULT_VARIANT_CASES)
def test_hash_equals_released_hash(case):
    frame, expected_hash = DEFAULT_VARIANT_CASES[case]
    assert Provenance("frame", {}, [frame]).sha256 == expected_hash


@pytest.mark.parametrize("case", OTHER_VARIANT_CASES)
def test_released_hash_matches_only_the_same_values(case):
    frame, released_hash = OTHER_VARIANT_CASES[case]
    assert Provenance("frame", {}, [frame]).matches_hash(released_hash)
    assert not Provenance("frame", {}, [frame.replace("u2", "u3")]).matches_hash(released_hash)
