"""What several front ends need."""
