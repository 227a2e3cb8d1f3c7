"""What Argo's expression languages mean, implemented in Python.

Argo Workflows is written in Go, and its expressions get their meaning from Go libraries. When
Refloat runs a compiled Workflow, each expression must give the same text as it would in Argo. That
includes the details in which Go differs from Python, such as how a float is printed. There is no Go
code here.

    expr.py         `{{= … }}` expressions, in the language of the library expr
    sprig.py        the `sprig.*` functions that those expressions can call
    conditions.py   `when`, in the language of the library govaluate
    loops.py        `{{item}}`, and the outputs that a loop gathers
    printing.py     how Go reads and writes values; read it first, as all the others use it

The compiler's Argo front end parses `{{= … }}`, and this package supplies the operations at run
time. Only `when` is also parsed here. Each module exports an `OPERATORS` table, which
`text_operators.py` merges into its own. Stored plans refer to the operators by name, so none ever
changes its meaning.
"""
