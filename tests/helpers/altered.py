"""`sfi eval` with one thing altered, for docs/results.md: `python altered.py CHANGE MODEL FLAGS...`.

outliers     two rotary pairs of each key are 32 times as large, and the queries' as much smaller
SINK,NEWEST  a low-bit cache's edges have those sizes
"""

import sys

from coding import plant_outliers

from sfi_compile.cli import evaluation, main
from sfi_compile.kernels import low_bit

if __name__ == "__main__":
    change, load = sys.argv[1], evaluation.load_model
    if change == "outliers":
        evaluation.load_model = lambda *arguments: plant_outliers(load(*arguments), 32)
    else:
        low_bit.SINK, low_bit.NEWEST = map(int, change.split(","))
    sys.exit(main(["eval", *sys.argv[2:]]))
