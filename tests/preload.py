"""What the server of `forks` does once, so that no process that is forked from it has to."""

import gc
import importlib

from seqmill.core.registry import BUILT_IN, task_named_by_user
from seqmill.reporting.rendering import templates

for name in (
    *("groups", "hypothesis", "ir_measures", "pytrec_eval", "torch._dynamo"),
    *("seqmill.api", "seqmill.cli.main", "seqmill.tools.verify", "seqmill.parallel.local_sgd"),
    *("seqmill.parallel.pipeline", "seqmill.parallel.sharded", "seqmill.tools.sweep.command"),
):
    importlib.import_module(name)
for name in BUILT_IN:
    task_named_by_user(name)
for name in templates().list_templates():
    templates().get_template(name)

gc.freeze()  # A collection in a fork would copy every page of the server's.
