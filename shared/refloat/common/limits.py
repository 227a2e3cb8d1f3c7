"""How large an input may be. docs/format.md states the same numbers to users."""

KIB = 1024
MIB = 1024 * KIB

SOURCE_BYTES = 16 * MIB
FILES_BYTES = 16 * MIB
FILES_COUNT = 2_000
NESTING = 64
DOCUMENT_VALUES = 1_000_000
"""Scalars, lists and mappings in a source, with every alias counted as what it stands for."""
EXPANDED_BYTES = 64 * MIB
NODES = 20_000
LOOP_ITEMS = 1_000_000
DEPTH = 100
"""Of pipelines and groups inside each other, as recursion makes them."""
EXPRESSION_CHARS = 2_000
EXPRESSION_NESTING = 32
RANGE_ITEMS = 1_000_000
SCRIPT_BYTES = 200 * KIB
"""A script reaches its pod in an annotation, and Kubernetes allows 256 KiB of those."""
VALUE_BYTES = 4 * MIB
DURATION_SECONDS = 366 * 86_400
STORAGE_SHARE = 0.9
"""Of the NATS server's storage, what may be used before new runs are refused."""
