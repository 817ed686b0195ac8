"""The subcommands of `keyvm`. `keyvm.cli.app` registers them."""
