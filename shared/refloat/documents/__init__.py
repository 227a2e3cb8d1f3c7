"""Reads YAML and JSON documents so that each problem can name its field and its line.

Read `yaml_tree.py` first. It parses text into a tree that keeps the line of each value. `fields.py`
reads typed values from that tree, and collects the problems. `file_patterns.py` says which files
the patterns under a pipeline's `files` select.
"""
