"""The options that spread a command over a Ray cluster."""

import click

from ropewalk.cli.options import POSITIVE_INT, create_option_group

cluster_options = create_option_group(
    "cluster_keywords",
    dict,
    cluster=click.option("--cluster", metavar="local|ADDRESS", help="Start a private Ray cluster, or join one."),
    workers=click.option("--workers", type=POSITIVE_INT, metavar="N", help="Model copies. Default: one per node."),
)
