"""The parts of `sfi bench`. Each has `measure`, which checks its input and yields its result so far, and `table`."""
