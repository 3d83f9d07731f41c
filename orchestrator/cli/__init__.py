"""The `ensemblage` command: a module per subcommand, none with a slow import at its top."""
