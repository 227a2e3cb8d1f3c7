"""One front end for each source format."""
