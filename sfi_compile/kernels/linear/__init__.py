"""A decode step's linear layers and experts, with the operations around them that would each cost a launch."""

PROJECTED_ROWS = 16  # the most of a one-token step that go to the kernel
ALIGNMENT = 16  # elements of a weight's sides; the kernels' loads are slow without it
SQUARED_COLUMNS = 16  # that one partial sum of an RMS norm covers
