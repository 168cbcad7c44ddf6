"""python -m tests.survey [number of problems] [the start of a family's name]"""

import sys

from . import main

if __name__ == "__main__":
    main(*sys.argv[1:])
