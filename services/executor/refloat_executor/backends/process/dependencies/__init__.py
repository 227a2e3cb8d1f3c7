"""What a process's result depends on, besides the plan."""
