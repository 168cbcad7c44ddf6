"""Stored models whose formulas or columns a new fit would refuse, or read in another way.

The files in `version2/formulas` were written by `python -m tests.stored_formulas` with the code of
commit c367023. Never write them again: they stand for files on users' disks.
"""

from pathlib import Path

import numpy as np

import jaxblr as blr

from . import stored_models

FOLDER = Path(__file__).parent / "version2" / "formulas"
TABLE = stored_models.TABLE.assign(
    month=stored_models.i % 12 + 1,
    code=["1", "10", "2", "NA"] * 15,
    spelled=["a", "A", " a", "", "b"] * 12,
    no=np.cos(stored_models.i),
)
FORMULAS = {
    "repeated": "y ~ x*x + (z)**2 - absent",
    "splines": "y ~ bs(x, knots=[0.5, -0.5]) + cc(month, df=3, constraints='center')",
    "text": "y ~ code + spelled + center(nº)",
    "nested": "y ~ f:code + f/x",
}


def numbers(model):
    return model.predict(TABLE).to_numpy()


if __name__ == "__main__":
    FOLDER.mkdir()
    models = {name: blr.fit_table(TABLE, formula) for name, formula in FORMULAS.items()}
    for name, model in models.items():
        blr.save(FOLDER / f"{name}.npz", model)
    np.savez(FOLDER / "expected.npz", **{name: numbers(model) for name, model in models.items()})
