"""`save` and `load`.

The files in `version1` and `version2` were written by `results` and `groups` below. Never write
them again: they stand for files on users' disks.
"""

import dataclasses
import datetime
import io
import json
import pickle
import tracemalloc
import zipfile
from pathlib import Path

import jax
import narwhals as nw
import numpy as np
import pytest

import jaxblr as blr

from ..problems import hard

HERE = Path(__file__).parent.parent
X, y, SCALE, SIGMA = hard("years")
Y = np.column_stack([y, -y])


def results():
    prior = blr.Prior.from_cov([1.0, 0.0], [[1e8, 10.0], [10.0, 1.0]])
    summaries = blr.summarize_groups(X, y, np.arange(200) % 3, 4)
    return {
        "posterior": blr.fit(X, Y, prior, [0.1, 0.2], noise_dof=3),
        "priors": jax.vmap(blr.Prior)(np.zeros(3), np.array([0, 1, np.inf])),
        "summaries": summaries,
        "learned": blr.learn_from_summary(summaries[0], prior, integrate=False),
    }


def table(library):
    day = [datetime.date(2020, 1, 1 + i % 2) for i in range(200)]
    time = (np.arange(200) % 3).astype("datetime64[ns]")
    columns = {"day": day, "time": time, "name": ["a", "é"] * 100, "x": X[:, 1], "y": y}
    zoned = nw.col("time").dt.replace_time_zone("UTC").dt.convert_time_zone("Asia/Tokyo")
    return nw.from_dict(columns, backend=library).with_columns(zoned).to_native()


def groups(library):
    return blr.fit_groups(table(library), y="y", x="x", by=["day", "time", "name"], integrate=False)


@pytest.fixture(scope="module")
def made():
    return results()


def test_results_come_back_bit_for_bit(made, tmp_path):
    for result in made.values():
        blr.save(tmp_path / "file", result)
        loaded = blr.load(tmp_path / "file")
        jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), loaded, result)
        assert repr(loaded) == repr(result) and len(repr(result).splitlines()) < 8
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.parametrize("kind", ["version1/{}.npz", "version2/{}.npz", "version2/{}.pickle"])
def test_every_version_opens_and_goes_on(made, kind):
    load = blr.load if kind.endswith("npz") else lambda path: pickle.loads(path.read_bytes())
    stored = {name: load(HERE / kind.format(name)) for name in made}
    assert jax.tree.structure(stored) == jax.tree.structure(made)
    for read in [
        lambda r: blr.update(r["posterior"], X[:1], Y[:1]).cov,
        lambda r: blr.update(r["posterior"], X[:1], Y[:1]).log_evidence,
        lambda r: blr.condition(r["summaries"][1], r["learned"].prior, SIGMA).mean,
        lambda r: r["learned"].posterior.std,
        lambda r: r["priors"][2].scale,
    ]:
        np.testing.assert_allclose(read(stored), read(made), rtol=1e-4)
    found, expected = (
        g.predict(table("pandas")) for g in (load(HERE / kind.format("groups")), groups("pandas"))
    )
    np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_a_group_fit_keeps_its_keys_and_its_kind_of_table(library, tmp_path):
    pytest.importorskip(library)
    fit = groups(library)
    blr.save(tmp_path / "file", fit)
    loaded = blr.load(tmp_path / "file")
    assert loaded.labels == fit.labels and len(fit.labels) == 6 and repr(loaded) == repr(fit)
    assert loaded.coefficients().equals(fit.coefficients())
    assert loaded.predict(table(library), "raise").equals(fit.predict(table(library)))


def test_float64_is_narrowed_only_on_request(tmp_path):
    with jax.enable_x64(True):
        blr.save(tmp_path / "file", blr.Prior(np.float64(0.1), np.float64(1)))
        assert blr.load(tmp_path / "file").mean == 0.1
    with pytest.raises(ValueError, match="jax_enable_x64"):
        blr.load(tmp_path / "file")
    assert blr.load(tmp_path / "file", dtype="float32").mean == np.float32(0.1)
    with jax.enable_x64(True):
        blr.save(tmp_path / "file", blr.Prior(0.0, np.float64(1e45)))
    with pytest.raises(ValueError, match="beyond float32"):
        blr.load(tmp_path / "file", dtype="float32")


def test_bad_files(tmp_path):
    path, whole = tmp_path / "file.npz", (HERE / "version2/priors.npz").read_bytes()
    for length in range(0, len(whole), 37):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="truncated"):
            blr.load(path)
    for arrays, words in [
        ({"a": np.zeros(2)}, r"not written by jaxblr\.save"),
        ({"header": np.array({}, object)}, r"not written by jaxblr\.save"),
        ({"header": json.dumps({"format": "jaxblr", "version": 4})}, "version 4.*Upgrade"),
    ]:
        np.savez(path, **arrays)
        with pytest.raises(ValueError, match=words):
            blr.load(path)


def edited(path, name, fields=(), **entries):
    """A copy of a stored file with other fields in its record, or other arrays."""
    with np.load(HERE / f"version2/{name}.npz") as archive:
        arrays = dict(archive)
    header = json.loads(str(arrays["header"]))
    header["result"].update(fields)
    np.savez(path / "file.npz", **arrays | entries | {"header": json.dumps(header)})
    return path / "file.npz"


def test_parts_that_do_not_fit_are_damage(tmp_path):
    for name, fields, entries in [
        ("posterior", {}, {"R": np.zeros((2, 3, 3))}),
        ("posterior", {}, {"offset": np.zeros(3)}),
        ("posterior", {}, {"status": np.int32(9)}),
        ("posterior", {}, {"count": np.array("many")}),
        ("posterior", {"mean": None}, {}),
        ("posterior", {"dtype": "int8"}, {}),
        ("summaries", {"outputs": [5]}, {}),
        ("priors", {"kind": None}, {}),
        ("learned", {"prior": 3}, {}),
        ("groups", {"keys": {}}, {}),
    ]:
        with pytest.raises(ValueError, match="damaged"):
            blr.load(edited(tmp_path, name, fields, **entries))


def test_a_changed_byte_is_damage_or_harmless(tmp_path):
    whole, expected = (HERE / "version2/priors.npz").read_bytes(), [0, 1, np.inf]
    for i in range(len(whole)):
        (tmp_path / "file").write_bytes(whole[:i] + bytes([whole[i] ^ 0x4C]) + whole[i + 1 :])
        try:
            scale = blr.load(tmp_path / "file").scale
        except ValueError as error:
            assert "damaged" in str(error)
        else:
            np.testing.assert_array_equal(scale, expected)


def test_a_huge_claim_is_refused_before_allocating(tmp_path):
    claim, header = io.BytesIO(), {"descr": "<f8", "fortran_order": False, "shape": (2**28,)}
    np.lib.format.write_array_header_1_0(claim, header)
    with zipfile.ZipFile(tmp_path / "file", "w") as archive:
        archive.writestr("header.npy", claim.getvalue())
    tracemalloc.start()
    with pytest.raises(ValueError, match="claims"):
        blr.load(tmp_path / "file")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**22


def test_what_a_later_release_adds_is_never_dropped(tmp_path):
    with pytest.raises(ValueError, match=r"later jaxblr\. Upgrade"):
        blr.load(edited(tmp_path, "learned", {"more": 1}))
    assert blr.load(edited(tmp_path, "learned", {"more": None})).converged


def test_the_offset_and_the_origin_are_kept(made, tmp_path):
    moved = blr.load(edited(tmp_path, "posterior", offset=np.array([1.0, 2.0])))
    found, plain = (blr.update(post, X[:1], Y[:1]) for post in (moved, made["posterior"]))
    change = found.log_evidence_per_output - plain.log_evidence_per_output
    np.testing.assert_allclose(change, [1, 2], atol=1e-3)
    marked = dataclasses.replace(moved, _origin=np.int32(2))
    blr.save(tmp_path / "file", marked)
    assert blr.load(tmp_path / "file")._origin == 2
    assert pickle.loads(pickle.dumps(marked))._origin == 2


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError("No space left")

    blr.save(tmp_path / "file", blr.Prior(7.0))
    (tmp_path / "file").chmod(0o600)
    blr.save(tmp_path / "file", blr.Prior(7.0))
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o600
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        blr.save(tmp_path / "file", blr.Prior(8.0))
    assert blr.load(tmp_path / "file").mean == 7 and len(list(tmp_path.iterdir())) == 1
