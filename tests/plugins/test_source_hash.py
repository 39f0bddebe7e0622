"""The hash that decides whether `compare` trains a plug-in model again."""

import linecache

import pytest

from recbole_stgcan.config.code_inspection import compute_source_hash

SOURCE = """
SCALE = 2
def compute_offset(): return 1
class Model:
    def score(self): return SCALE * compute_offset()
"""
EDITS = [("SCALE = 2", "SCALE = 3"), ("return 1", "return 4"), ("SCALE *", "SCALE +")]


@pytest.fixture
def load_model_class(tmp_path, monkeypatch):
    """Executes source as a module file, as a notebook cell, or as a string whose source is not retrievable."""

    def load_from(origin, source):
        namespace = {"__name__": "user_module"}
        filename = f"<{origin}>"
        if origin == "file":
            (tmp_path / "user_module.py").write_text(source)
            filename = namespace["__file__"] = str(tmp_path / "user_module.py")
        elif origin == "notebook":  # IPython registers each cell like this.
            monkeypatch.setitem(linecache.cache, filename, (len(source), None, source.splitlines(True), filename))
        exec(compile(source, filename, "exec"), namespace)
        return namespace["Model"]

    return load_from


@pytest.mark.parametrize("origin", ["file", "notebook", "no_source"])
@pytest.mark.parametrize("edit", EDITS, ids=["constant", "helper", "method"])
def test_hash_changes_only_after_edit(origin, edit, load_model_class):
    original_hash = compute_source_hash(load_model_class(origin, SOURCE))
    assert compute_source_hash(load_model_class(origin, SOURCE.replace(*edit))) != original_hash
    assert compute_source_hash(load_model_class(origin, SOURCE)) == original_hash


@pytest.mark.parametrize(("origin", "expected_prefix"), [("file", "49db808a"), ("notebook", "a223688d")])
def test_hash_is_independent_of_python_release(origin, expected_prefix, load_model_class):
    assert compute_source_hash(load_model_class(origin, SOURCE))[:8] == expected_prefix


def test_class_loaded_before_edit_does_not_get_hash_of_edited_file(load_model_class):
    stale_class = load_model_class("file", SOURCE)
    edited_class = load_model_class("file", SOURCE.replace("return 1", "return 4"))
    assert compute_source_hash(stale_class) != compute_source_hash(edited_class)
