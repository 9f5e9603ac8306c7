"""Independent readings of the methods and of sampling, and the checks that hold a run to them."""
