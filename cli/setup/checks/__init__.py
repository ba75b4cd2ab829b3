"""The checks of `doctor` and `init`."""
