"""What an installation is configured with, and the files that it keeps in its home folder.

Read `settings.py` first, for the `REFLOAT_*` variables, and then `operator_file.py`, for the YAML
file that restricts pipelines and adds kinds and rules. `retry_rules.py` reads those rules. The
other modules are about the home folder, `REFLOAT_HOME`.
"""
