"""How processes that no MPI launcher has introduced find each other."""
