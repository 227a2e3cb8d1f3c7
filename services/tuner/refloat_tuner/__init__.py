"""The tuner proposes the trials of a search.

It keeps no state, because each request carries the study and all trials so far. `propose` is the
entry point, `samplers`, `parzen`, `hyperband` and `pbt` hold the algorithms, and `space` converts
their numbers to a search's values.
"""
