"""Settings, the operator's file and the files in REFLOAT_HOME."""
