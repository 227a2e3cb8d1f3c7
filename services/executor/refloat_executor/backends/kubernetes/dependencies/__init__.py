"""What a pod's result depends on, besides the plan."""
