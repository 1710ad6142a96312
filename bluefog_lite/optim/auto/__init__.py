"""`compression="auto"`, which times the first steps and the links, and then chooses a plan."""
