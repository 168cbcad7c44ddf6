"""Run R on a table. It needs Rscript, with lme4 and mgcv."""

import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np

_PREAMBLE = """
suppressMessages({library(lme4); library(mgcv)})
d <- read.csv(commandArgs(TRUE)[1], stringsAsFactors = TRUE)
say <- function(...) {
  values <- sprintf("%.12g", as.numeric(unlist(list(...))))
  cat("[", paste(sub("^NA$", "NaN", values), collapse = ","), "]\\n", sep = "")
  flush(stdout())
}
input <- file("stdin", "r")
while (length(line <- readLines(input, 1))) invisible(eval(parse(text = line)))
"""


class R:
    """One process, which holds the table as `d`. Text columns are factors."""

    def __init__(self, table):
        self._folder = tempfile.TemporaryDirectory()
        script, data = (Path(self._folder.name, name) for name in ("script.R", "table.csv"))
        script.write_text(_PREAMBLE)
        table.to_csv(data, index=False)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = subprocess.Popen(["Rscript", script, data], **pipes)

    def __call__(self, code: str, *wanted: str) -> np.ndarray:
        """Run a line of code, and return the numbers in these expressions as one vector."""
        print(f"{code or 'NULL'}; say({', '.join(wanted)})", file=self._process.stdin, flush=True)
        return np.array(json.loads(self._process.stdout.readline()))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.communicate()
        self._folder.cleanup()
