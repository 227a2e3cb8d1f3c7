"""What all the services have in common."""
