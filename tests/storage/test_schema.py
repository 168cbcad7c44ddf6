"""What follows from each result's declaration: nothing is dropped, and damage shows at once."""

import io
import json
import pickle
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import jaxblr as blr
from jaxblr import _storage
from jaxblr._storage import files, forms, results
from jaxblr._storage.schema import Schema

from ..stored_options import GAPS, HERE, ROWS, answers, models

CURRENT = sorted(str(path.relative_to(HERE)) for path in HERE.glob("version3/*/*.npz"))
EARLIER = [
    *(f"version1/{name}.npz" for name in ("groups", "learned", "summaries")),
    *(f"version2/{name}.npz" for name in ("groups", "models/table", "models/window")),
    *(f"version2/extended/{name}.npz" for name in ("named", "table_intercepts_pyarrow")),
]


class Editable:
    """A result's file, to be loaded again after changes to its `header` and its `arrays`."""

    def __init__(self, path, folder):
        if "polars" in path.name:
            pytest.importorskip("polars")
        with np.load(path) as archive:
            self.arrays = dict(archive)
        self.header, self.path = json.loads(str(self.arrays["header"])), folder / "edited.npz"

    def load(self, **arrays):
        np.savez(self.path, **self.arrays | arrays | {"header": json.dumps(self.header)})
        return blr.load(self.path)


def dicts(value):
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for part in list(value.values() if isinstance(value, dict) else value):
            yield from dicts(part)


def test_the_fixtures_hold_every_kind_of_record(tmp_path):
    headers = [Editable(HERE / name, tmp_path).header for name in CURRENT if "polars" not in name]
    modules = [forms, *(m for name, m in vars(_storage).items() if name.endswith("results"))]
    schemas = [s for module in modules for s in vars(module).values() if isinstance(s, Schema)]
    schemas += results.POSTERIOR.fields["factor"].schemas
    assert {s.kind for s in schemas} == {d["kind"] for d in dicts(headers) if "kind" in d}
    documented = set(re.findall(r"`(\w+)`", "".join(module.__doc__ for module in modules)))
    assert not {name for s in schemas for name in (s.kind, *s.recorded)} - documented


def test_every_public_class_is_declared():
    classes = {cls for name in blr.__all__ if isinstance(cls := getattr(blr, name), type)}
    classes |= {subclass for cls in classes for subclass in cls.__subclasses__()}
    assert classes - {blr.Status} == {schema.cls for schema in files.RESULT.schemas}


@pytest.mark.parametrize("name", CURRENT + EARLIER)
def test_an_unknown_field_is_refused_at_any_depth_unless_it_is_null(name, tmp_path):
    file = Editable(HERE / name, tmp_path)
    expected = repr(file.load())
    for record in list(dicts(file.header)):
        record["more"] = 0
        with pytest.raises(ValueError, match=r"'more', which needs a later jaxblr\. Upgrade"):
            file.load()
        record["more"] = None
    assert repr(file.load()) == expected


def test_an_unknown_field_in_a_pickle_is_refused():
    function, (record,) = pickle.dispatch_table[blr.Prior](blr.Prior())
    record["fields"]["more"] = 0
    with pytest.raises(ValueError, match="'more', which needs a later"):
        function(record)


def test_an_unknown_form_asks_for_an_upgrade(tmp_path):
    file = Editable(HERE / "version3/kinds/table_given.npz", tmp_path)
    file.header["result"]["solution"]["estimates"]["weights"]["kind"] = "Banded"
    with pytest.raises(ValueError, match="Banded, which needs a later"):
        file.load()


@pytest.mark.parametrize("name", CURRENT)
def test_an_array_of_another_shape_or_type_is_damage(name, tmp_path):
    file = Editable(HERE / name, tmp_path)
    for entry, a in file.arrays.items():
        if entry != "header" and "/levels/" not in entry:
            for wrong in np.stack([a] * 7, -1), a.astype(complex):
                if wrong.dtype == complex and "keys/" in entry:  # a key may be of any type
                    continue
                with pytest.raises(ValueError, match="damaged"):
                    file.load(**{entry: wrong})


def test_an_index_beyond_its_axis_is_damage(tmp_path):
    file = Editable(HERE / "version3/kinds/rolling_gaps.npz", tmp_path)
    for entry in "fit_of", "fits/pattern":
        with pytest.raises(ValueError, match="damaged"):
            file.load(**{entry: file.arrays[entry] + 1000})


def test_groups_without_rows_are_damage(tmp_path):
    file = Editable(HERE / "version3/kinds/table_intercepts_pyarrow.npz", tmp_path)
    with pytest.raises(ValueError, match="a row for each term that varies"):
        file.load(**{entry: file.arrays[entry][:, :0] for entry in ("data/R", "data/z")})


NEW = dict(models()) | {
    "groups_same": lambda: blr.fit_groups(ROWS, y="y", x="x", by="g", varying=[]),
    "table_twice": lambda: blr.fit_table(ROWS, "y ~ x + twice + z", by="g", varying=["x", "twice"]),
    "table_updated": lambda: blr.fit_table(ROWS[:30], "y ~ x", by="g", varying="x").update(
        ROWS[30:]
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", NEW)
def test_a_new_fit_with_any_options_comes_back_exactly(name, tmp_path):
    if "polars" in name:
        pytest.importorskip("polars")
    blr.save(tmp_path / "file", model := NEW[name]())
    np.testing.assert_equal(answers(name, blr.load(tmp_path / "file")), answers(name, model))


def test_an_empty_array_cannot_claim_a_huge_axis(tmp_path):
    file = Editable(HERE / "version3/kinds/rolling_gaps.npz", tmp_path)
    with pytest.raises(ValueError, match="claims the shape"):
        file.load(**{"keys/columns/0/missing": np.zeros((2**40, 0), bool)})


@pytest.mark.parametrize(
    "name",
    ["summaries", "posterior", "predictive", "window", "blocks", "independent", "table_given"],
)
def test_a_loaded_result_can_be_checked(name, tmp_path):
    file = Editable(HERE / f"version3/kinds/{name}.npz", tmp_path)
    blr.check(file.load())
    failed = {entry: a + 3 for entry, a in file.arrays.items() if entry.endswith("status")}
    with pytest.raises(ValueError, match=r"^INVALID_INPUT"):
        blr.check(file.load(**failed))


KEYED = {
    "text": GAPS,
    "objects": GAPS.astype({"g": object}).set_axis(list("ab" * 30)),
    "categories": GAPS.astype({"g": "category"}).set_index(["f", "t"], drop=False),
    "integers": GAPS.assign(g=pd.array([None, *(2**62 + ROWS.h[1:])], "Int64")),
    "times": GAPS.assign(day=GAPS.day.dt.tz_localize("Asia/Tokyo").where(GAPS.t != 3)),
    "indexed": GAPS.set_index("day"),
    "arrow": pa.table(GAPS),
}


@pytest.mark.parametrize("name", KEYED)
def test_a_rolling_fit_keeps_its_gaps_and_its_index(name, tmp_path):
    with pytest.warns(UserWarning):
        fit = blr.rolling_table(KEYED[name], "y ~ x", order="day", by="g", missing="drop")
    blr.save(tmp_path / "file", fit)
    loaded = blr.load(tmp_path / "file")
    assert repr(loaded) == repr(fit)
    for read in blr.RollingTableFit.coefficients, blr.RollingTableFit.forecasts:
        pair = (read(f).to_pandas() if name == "arrow" else read(f) for f in (loaded, fit))
        pd.testing.assert_frame_equal(*pair, check_exact=True)


def test_a_rolling_fit_can_be_checked():
    options = {"order": "t", "by": "g"}
    blr.check(blr.rolling_table(ROWS, "y ~ x", prior={"x": (0, 1)}, sigma_y=1.0, **options))
    # The first two rows of each of the five groups leave nothing from which to learn the noise.
    with pytest.raises(ValueError, match=r"IMPROPER in 10 of 60 members \(first at 0, 1,"):
        blr.check(blr.rolling_table(ROWS, "y ~ x", **options))


def stream(column, **options):
    buffer, rows = io.BytesIO(), pa.table({"key": column})
    with pa.ipc.new_stream(buffer, rows.schema, options=pa.ipc.IpcWriteOptions(**options)) as out:
        out.write_table(rows)
    return np.frombuffer(buffer.getvalue(), np.uint8)


@pytest.fixture(params=["pyarrow", "polars", "pandas"])
def with_keys(request, tmp_path):
    """Load a fit of five groups with another stream of keys."""
    pytest.importorskip(request.param)
    file = Editable(HERE / "version3/kinds/table_intercepts_pyarrow.npz", tmp_path)
    file.header["result"]["keys"]["library"] = request.param
    return lambda values: file.load(**{"keys/columns/0/values": values})


def test_a_stream_of_keys_cannot_grow_without_bound(with_keys):
    assert with_keys(stream(list("abcde"))).labels == list("abcde")
    long = pa.array([letter * 2**20 for letter in "abcde"])
    for values, words in [
        (stream(long, compression="zstd"), "compressed"),
        (stream(long.dictionary_encode(), compression="lz4"), "compressed"),
        (stream(pa.Array.from_buffers(pa.null(), 2**30, [None])), "claims more"),
    ]:
        with pytest.raises(ValueError, match=words):
            with_keys(values)


def test_a_shortened_stream_of_keys_is_damage(with_keys):
    whole = stream(list("abcde"))
    for length in range(0, len(whole), 11):
        with pytest.raises(ValueError, match="damaged"):
            with_keys(whole[:length])
