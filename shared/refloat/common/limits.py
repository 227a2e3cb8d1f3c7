"""The limits on the size of inputs. The reference of the pipeline format states them to users."""

KIB = 1024
MIB = 1024 * KIB

SOURCE_BYTES = 16 * MIB
"""The size of one pipeline's text."""
FILES_BYTES = 16 * MIB
FILES_COUNT = 2_000
"""This and `FILES_BYTES` limit the `files` that travel with a pipeline."""
CODEBASE_BYTES = 200 * MIB
CODEBASE_COUNT = 20_000
"""This and `CODEBASE_BYTES` limit the codebase that travels with Python steps."""
NESTING = 64
"""How deeply lists and mappings may be nested, in a source or in a value."""
DOCUMENT_VALUES = 1_000_000
"""How many scalars, lists and mappings a source may have once its YAML aliases are expanded."""
EXPANDED_BYTES = 64 * MIB
"""How much text a source may have once its YAML aliases are expanded."""
NODES = 20_000
"""How many tasks a pipeline may declare. The items of a loop do not count."""
LOOP_ITEMS = 1_000_000
DEPTH = 100
"""How deeply pipelines and groups may be nested at run time. This ends a runaway recursion."""
RUN_NODES = 3_000_000
"""How many nodes one epoch of a run may create, counting the items of loops."""
DEEP_GROUPS = 20_000
DEEP = 10
"""At most `DEEP_GROUPS` groups may be open at once below this depth. A recursion that branches
would fill the scheduler's memory long before it reached `DEPTH`."""
EXPRESSION_CHARS = 2_000
GENERATED_EXPRESSION_CHARS = 100_000
"""The limit for CEL that a tool has written, such as a KFP condition."""
EXPRESSION_NESTING = 32
OPERATIONS = 5_000_000
"""How much work one node's expressions may do. See expressions/budget.py."""
RESOURCE_OPERATIONS = 500_000
"""The limit for an expression on a resource, which the executor evaluates on its event loop."""
RANGE_ITEMS = 1_000_000
"""How many numbers one call of `range()` may produce."""
SCRIPT_BYTES = 200 * KIB
"""A script reaches its pod in an annotation, and Kubernetes allows 256 KiB of those."""
VALUE_BYTES = 4 * MIB
"""The size of an output that is a value, and of the text that a replacement may produce."""
DURATION_SECONDS = 366 * 86_400
STORAGE_SHARE = 0.9
"""New runs are refused once more than this share of the NATS server's storage is used."""
LABELS = 32
LABEL_CHARS = 256
METRICS = 100
"""How many metrics an attempt may have, and how many a run's summary does."""
