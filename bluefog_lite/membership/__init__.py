"""Which ranks are alive, in a job that goes on after losing some."""
