"""Running calls on a backend, in a process that may die."""
