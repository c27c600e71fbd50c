"""The kernels and tuning that only a CPU uses."""
