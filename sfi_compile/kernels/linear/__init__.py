"""Linear layers of a decode step that share their input, with the steps around them that would cost a launch."""

PROJECTED_ROWS = 16  # the most of a one-token step that go to the kernel
SQUARED_COLUMNS = 16  # that one partial sum of an RMS norm covers
