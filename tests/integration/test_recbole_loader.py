"""RecBole's own loader under pandas 3. The expected values are its output under pandas 2.3.3."""

import pytest
import torch
from recbole.config import Config
from recbole.data import create_dataset

import recbole_stgcan  # noqa: F401 (installs the shims)

pytestmark = pytest.mark.filterwarnings(
    "error::pandas.errors.ChainedAssignmentError", "ignore::pandas.errors.Pandas4Warning"
)

# Item i3 has no row in the item file, so RecBole drops its interaction. Every feature has an empty cell.
ATOMIC_FILES = {
    "inter": [
        "user_id:token,item_id:token,rating:float,device:token",
        "u1,i1,1,phone",
        "u1,i2,,",
        "u2,i3,5,laptop",
        "u2,i4,3,phone",
    ],
    "item": [
        "item_id:token,brand:token,price:float,tags:token_seq,sizes:float_seq",
        "i1,acme,2,red big,1 3",
        "i2,,6,,5",
        "i4,zeta,,big,",
    ],
}


@pytest.fixture
def load_dataset(tmp_path):
    (tmp_path / "shop").mkdir()
    for suffix, lines in ATOMIC_FILES.items():
        (tmp_path / "shop" / f"shop.{suffix}").write_text("\n".join(lines))

    def load_with(**overrides):
        defaults = {"data_path": str(tmp_path), "field_separator": ",", "load_col": None, "normalize_all": None}
        dataset = create_dataset(Config("BPR", "shop", config_dict=defaults | overrides))
        dataset._change_feat_format()
        return dataset

    return load_with


def test_loader_fills_missing_tokens_floats_and_sequences(load_dataset):
    dataset = load_dataset()
    assert dataset.inter_feat["rating"].tolist() == [1, 2, 3]
    assert dataset.inter_feat["device"].tolist() == [1, 0, 1]
    assert dataset.item_feat["brand"].tolist() == [0, 1, 0, 2]
    assert dataset.item_feat["price"].tolist() == [4, 2, 6, 4]
    assert dataset.item_feat["tags"].tolist() == [[0, 0], [1, 2], [0, 0], [2, 0]]
    assert dataset.item_feat["sizes"].tolist() == [[0, 0], [1, 3], [5, 0], [0, 0]]
    assert dataset.field2id_token["tags"].tolist() == ["[PAD]", "red", "big"]


def test_loader_normalizes_float_sequences(load_dataset):
    actual = load_dataset(normalize_field=["sizes"]).item_feat["sizes"]
    assert actual.tolist() == [[0, 0], [0, 0.5], [1, 0], [0, 0]]


def test_loader_discretizes_float_sequences(load_dataset):
    dataset = load_dataset(numerical_features=["sizes"], discretization={"sizes": {"method": "ED", "bucket": 4}})
    expected_buckets = torch.tensor([[0.0, 0], [1, 2], [4, 0], [0, 0]])
    torch.testing.assert_close(dataset.item_feat["sizes"][..., 1], expected_buckets)
